"""This machine: its processes, and the memory and cores that its control groups leave."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from servetune.data import Data, digest

BUILDER_NICENESS = 10
"""A tenth of a contested core. At the very lowest priority a busy server is never tuned."""

_PR_SET_PDEATHSIG = 1
_PARENT_POLL = 0.25
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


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


def settle(parent: int) -> None:
    """Yield to serving in every respect, and die with `parent`."""
    logging.basicConfig(format="%(asctime)s %(process)d %(message)s", level=logging.WARNING)
    logging.getLogger("servetune").setLevel(logging.INFO)
    os.umask(0o077)
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, BUILDER_NICENESS)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        with contextlib.suppress(OSError, psutil.Error):
            Path("/proc/self/oom_score_adj").write_text("1000")
            psutil.Process().ionice(psutil.IOPRIO_CLASS_BE, 7)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL)
        end_group()

    threading.Thread(target=watch, daemon=True).start()


def end_group() -> None:
    """Kill this process, and its group if it leads one."""
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def _cgroups(controller: str) -> Iterator[Path]:
    """Where this process's group and those above it may be, in cgroup v2 and v1.

    A container sees its own group at the root, whatever path it is told.
    """
    told = {"": "/", controller: "/"}
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, names, path = line.split(":", 2)
            told |= {name: path for name in names.split(",") if name in told}
    for name, path in told.items():
        own = Path() if ".." in path.split("/") else Path(path.lstrip("/"))
        yield from (_CGROUPS / name / group for group in (own, *own.parents))


class MemoryLimit(NamedTuple):
    """A control group's. Past it the kernel may kill every process of the container."""

    limit: int
    free: int

    @property
    def reserve(self) -> int:
        """What a builder leaves free, for the workers and for its own next allocation."""
        return min(self.limit // 10, 2**30)


def memory_limit() -> MemoryLimit | None:
    """The limit that is nearest to being reached, if there is any."""
    found = []
    for group in _cgroups("memory"):
        for limit_file, used_file, total in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limit = int((group / limit_file).read_text())
                if limit < 2**62:  # v1's way to say "max"
                    used = int((group / used_file).read_text())
                    stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                    cached = (int(stat.get(f"{total}{n}_file", 0)) for n in ("inactive", "active"))
                    found.append(MemoryLimit(limit, limit - used + sum(cached)))
    return min(found, key=lambda each: each.free - each.reserve, default=None)


def free_memory() -> int:
    """Bytes that can be had without swapping, within the container's limit if there is one."""
    free, group = int(psutil.virtual_memory().available), memory_limit()
    return min(free, group.free) if group else free


def usable_cores() -> int:
    """Those that this process may run on, and no more than its quota of time keeps busy."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in _cgroups("cpu"):
        for names in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores
