"""How the builder and its children behave as processes: humble, bounded, never orphaned."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from servetune.policy import BUILDER_NICENESS

_PR_SET_PDEATHSIG = 1
_POLL = 0.25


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
            time.sleep(_POLL)
        end_group()

    threading.Thread(target=watch, daemon=True).start()


def end_group() -> None:
    """Kill this process, and its group if it leads one."""
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def enforce(seconds: float, memory: int, stop: Callable[[str, str], None]) -> None:
    """Past either limit, call `stop` with what happened and the limit's setting, and end.

    A child over memory ends alone.
    """
    deadline = time.monotonic() + seconds
    signal.alarm(int(seconds) + 30)  # for native code that never lets the thread below run

    def watch() -> None:
        me = psutil.Process()
        reason = None
        while reason is None:
            time.sleep(2 * _POLL)
            with contextlib.suppress(psutil.Error):
                children = me.children(recursive=True)
                if sum(p.memory_info().rss for p in (me, *children)) > memory:
                    for child in children:
                        child.kill()
                    if not children:
                        reason = f"it needed more than {memory / 1e6:.0f} MB", "build_memory"
            if time.monotonic() > deadline:
                reason = f"it took longer than {seconds:.0f} seconds", "build_timeout"
        try:
            stop(*reason)
        finally:
            end_group()

    threading.Thread(target=watch, daemon=True).start()
