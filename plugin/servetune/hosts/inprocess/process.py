"""The tuners of this process, and what becomes of them at a fork and at the exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from multiprocessing.util import Finalize

import torch

from servetune.serving.tuner import Tuner

PATIENCE = 5.0
"""Seconds for which an exit waits for the last samples to be stored."""
_FORK_PATIENCE = 30.0
_FIRST = os.getpid()

tuners: list[Tuner] = []
_forking = threading.local()


def _before_fork() -> None:
    """A thread that is left behind in mid-step would hold its locks, and imports, for ever."""
    _forking.pauses = contextlib.ExitStack()
    for tuner in list(tuners):
        _forking.pauses.enter_context(tuner.loops.paused(_FORK_PATIENCE))


def _in_parent() -> None:
    _forking.pauses.close()


def _in_child() -> None:
    for tuner in tuners:
        with tuner.board.faults.border("starting after a fork"):
            tuner.forked()


def on_wake() -> None:
    # A forked worker of multiprocessing's skips atexit.
    Finalize(None, _at_exit, exitpriority=0)
    if os.getpid() != _FIRST:
        # This has torch give up the parent's thread pool. Else its exit would wait for whichever
        # of our threads has come to have the id of one of those.
        torch.set_num_threads(torch.get_num_threads())


def _at_exit() -> None:
    """A thread that is inside torch when the interpreter ends would abort the process."""
    deadline = time.monotonic() + PATIENCE
    for tuner in list(tuners):
        tuner.stop(max(deadline - time.monotonic(), 0.0))


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
atexit.register(_at_exit)
