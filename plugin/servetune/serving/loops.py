"""Steps that are repeated in background threads, and that can be paused and ended."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from servetune.serving.faults import Faults


class Loops:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._ending = threading.Event()
        self._threads: dict[threading.Thread, threading.Lock] = {}
        """Each holds its lock during a step."""

    def start(self, step: Callable[[], None], pause: float, last: Callable[[], None]) -> None:
        """`last` is called on the same thread, once the loops are ending."""
        lock = threading.Lock()

        def do(work: Callable[[], None]) -> None:
            with lock, self._faults.border("the background loop"):
                work()

        def loop() -> None:
            while not self._ending.is_set():
                do(step)
                self._ending.wait(pause)
            do(last)

        thread = threading.Thread(target=loop, name=f"servetune-{step.__name__}", daemon=True)
        thread.start()
        self._threads[thread] = lock

    @contextlib.contextmanager
    def paused(self, patience: float) -> Iterator[None]:
        """Between two steps of each, unless one takes longer than `patience` seconds."""
        with contextlib.ExitStack() as stack:
            for lock in list(self._threads.values()):
                if lock.acquire(timeout=patience):
                    stack.callback(lock.release)
            yield

    def end(self, patience: float) -> None:
        self._ending.set()
        deadline = time.monotonic() + patience
        for thread in list(self._threads):
            thread.join(max(deadline - time.monotonic(), 0.0))
