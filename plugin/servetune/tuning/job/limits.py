"""The limits on a builder's time and memory, and how it ends at one."""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from servetune.machine import end_group, memory_limit

_POLL = 0.25
_MEMORY_POLL = 0.05

CONTAINER = "container"
"""Stands for a setting in a call of `stop`, where the limit is the control group's."""


class Deadline:
    """The time that a build has left."""

    def __init__(self, seconds: float) -> None:
        self._start(seconds)

    def _start(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        signal.alarm(max(int(seconds), 0) + 30)  # for native code that lets no thread run

    def passed(self) -> bool:
        return time.monotonic() > self._end

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        left, self._end = self._end - time.monotonic(), math.inf
        signal.alarm(0)
        try:
            yield
        finally:
            self._start(left)


def enforce(seconds: float, memory: int, stop: Callable[[str, str], None]) -> Deadline:
    """Past either limit, call `stop` with what happened and the limit's setting, and end.

    A child over `memory` ends alone. Near the container's limit everything ends, whoever has
    grown: the kernel would take the workers too.
    """
    deadline = Deadline(seconds)

    def breach(thorough: bool) -> tuple[str, str] | None:
        if (group := memory_limit()) and group.free < group.reserve:
            left = f"{max(group.free, 0) / 1e6:.0f} MB of its {group.limit / 1e6:.0f} MB"
            return f"the container had only {left} left", CONTAINER
        if thorough:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                if sum(p.memory_info().rss for p in (psutil.Process(), *children)) > memory:
                    for child in children:
                        child.kill()
                    if not children:
                        return f"it needed more than {memory / 1e6:.0f} MB", "build_memory"
        if deadline.passed():
            return f"it took longer than {seconds:.0f} seconds", "build_timeout"
        return None

    def watch() -> None:
        pause = _MEMORY_POLL if memory_limit() else 2 * _POLL
        for step in itertools.count(1):
            time.sleep(pause)
            if reason := breach(thorough=step % round(2 * _POLL / pause) == 0):
                end_after(stop, *reason)

    threading.Thread(target=watch, daemon=True).start()
    return deadline


def end_after(last_words: Callable[..., None], *details: str) -> None:
    """Halt the children, call `last_words`, and end: sooner, if memory is about to run out."""
    try:
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.suspend()  # Killed, it would be reported as a candidate that failed.
        speaker = threading.Thread(target=last_words, args=details, daemon=True)
        speaker.start()
        speaker.join(_POLL)
        while speaker.is_alive():
            if (group := memory_limit()) and group.free < group.reserve // 2:
                break
            speaker.join(_MEMORY_POLL)
    finally:
        end_group()
