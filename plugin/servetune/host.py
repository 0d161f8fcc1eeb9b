"""This machine: its processes and its free memory."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from pathlib import Path

import psutil

from servetune.data import Data, digest

_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


class Process(Data):
    """Names one process for ever: pids are reused, and containers have their own."""

    pid: int
    started: float
    """Seconds after the machine's boot, which no change of the clock moves."""
    host: str
    namespace: str

    @classmethod
    def current(cls) -> Process:
        started = _started(psutil.Process())
        return cls(pid=os.getpid(), started=started, host=socket.gethostname(), namespace=_pids())

    def alive(self) -> bool | None:
        """None if the process is somewhere that cannot be seen from here."""
        if self.namespace != _pids():
            return None
        try:
            process = psutil.Process(self.pid)
            same = abs(_started(process) - self.started) < 2
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return None


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


@functools.cache
def _pids() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest(boot, os.readlink("/proc/self/ns/pid"))
    except OSError:
        return digest(socket.gethostname())


def free_memory() -> int:
    """Bytes that can be had without swapping, within the container's limit if there is one."""
    free = int(psutil.virtual_memory().available)
    for names in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):
            limit, used, stat = (Path("/sys/fs/cgroup", name).read_text() for name in names)
            fields = dict(line.split() for line in stat.splitlines())
            cached = sum(int(fields.get(name, 0)) for name in ("inactive_file", "active_file"))
            free = min(free, int(limit) - int(used) + cached)
    return free


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
