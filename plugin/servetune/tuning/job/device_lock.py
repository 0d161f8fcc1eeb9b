"""Builders take turns on a device, and one whose `initialize` is stuck gives its turn away."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import FileLock, Timeout

from servetune.errors import Conflict, StoreError
from servetune.tuning.job.limits import Deadline
from servetune.tuning.job.queue import Queue

_POLL = 0.25
_IDLE_PATIENCE, _BUSY_PATIENCE = 3.0, 30.0  # seconds in which it takes no more memory
_IDLE_SHARE = 0.03  # of a core; polling a lock takes less
_GROWTH = 4 * 2**20
_RESUME = signal.SIGURG  # never sent: only its handler is run


class DeviceLock:
    """One builder at a time loads and builds, so that they neither share memory nor spoil races."""

    def __init__(self, lock: Path, stage: Callable[[str], None], model: str = "") -> None:
        self._lock = FileLock(lock, thread_local=False)
        self._queue = Queue(lock.with_suffix(".queue"), model)
        self._stage = stage
        self._folder: Path | None = None
        self._queuing = False

    def take(self) -> None:
        self._queue.join()
        said = None
        while (ahead := self._queue.ahead()) or not self._try():
            stage = "waiting for another model's builder"
            if ahead:
                stage += f", that of {ahead[0]}; number {len(ahead)} in the queue"
            if stage != said:
                self._stage(said := stage)
            time.sleep(_POLL)
        self._stage("loading the model")

    def _try(self) -> bool:
        with contextlib.suppress(Timeout):
            return bool(self._lock.acquire(blocking=False))
        return False

    def leave(self) -> None:
        self._lock.release()
        self._queue.leave()

    def hindrance(self) -> str | None:
        """Where `initialize` is, and the remedy, if the turn was given away because of it."""
        if self._folder is None or self._lock.is_locked:
            return None
        frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        files = [frame for frame in frames if os.path.isfile(frame.filename)]
        own = [f for f in files if Path(f.filename).resolve().is_relative_to(self._folder)]
        frame = (own or frames)[-1]
        return (
            f"the handler's initialize has stalled at {Path(frame.filename).name}, line "
            f"{frame.lineno}. The builder runs it again beside the worker, so it must not wait "
            "for a lock or a port that the worker holds. Release that when initialize ends, or "
            "skip it where SERVETUNE_BUILDER is set in the environment"
        )

    @contextlib.contextmanager
    def initializing(
        self, folder: Path, timeout: float, deadline: Deadline, give_up: Callable[[str], None]
    ) -> Iterator[None]:
        """Around the user's code in `folder`, on the main thread.

        Once it stops loading, the turn is given away. If it then loads on, it is held where it
        is until the turn comes round again. After `timeout` seconds asleep, `give_up` is called.
        """
        done = threading.Event()

        def resume(*_: object) -> None:
            if not self._lock.is_locked and not self._queuing:
                self._queuing = True
                try:
                    with deadline.paused():
                        self.take()
                finally:
                    self._queuing = False

        def watch() -> None:
            grown = woken = _Usage.now()
            recent = deque([grown], round(_IDLE_PATIENCE / _POLL))
            while not done.wait(_POLL):
                recent.append(now := _Usage.now())
                if now.cpu - recent[0].cpu > _IDLE_SHARE * _IDLE_PATIENCE:
                    woken = now
                if self._queuing or now.memory > grown.memory + _GROWTH:
                    grown = woken = now
                    if not self._lock.is_locked and not self._queuing:
                        _thread.interrupt_main(_RESUME)
                elif not self._lock.is_locked:
                    if now.time - woken.time > timeout and (why := self.hindrance()):
                        give_up(why)
                elif (
                    now.time - woken.time > _IDLE_PATIENCE or now.time - grown.time > _BUSY_PATIENCE
                ):
                    self.leave()
                    with contextlib.suppress(OSError, Conflict, StoreError):
                        self._stage(self.hindrance() or "loading the model")

        self._folder = folder.resolve()
        signal.signal(_RESUME, resume)
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
            self._folder = None
        resume()


class _Usage(NamedTuple):
    """Of this process and its children, less the time of the thread that asks."""

    time: float
    cpu: float
    memory: int

    @classmethod
    def now(cls) -> _Usage:
        me, cpu, memory = psutil.Process(), -time.thread_time(), 0
        for process in (me, *me.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                cpu += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
        return cls(time.monotonic(), cpu, memory)
