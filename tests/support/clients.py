"""Eight clients that check every answer, for as long as a test waits for something else."""

import contextlib
import random
import threading
import time

from servetune.control.status import model_status
from servetune.errors import UnknownModel


class Clients:
    """`ask(random)` sends one request, and raises if it fails or its answer is wrong."""

    def __init__(self, ask, model, home):
        self._ask, self._model, self._home = ask, model, home
        self._faults, self._stop = [], threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(n,)) for n in range(8)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        self._check()

    def _run(self, seed):
        draw = random.Random(seed)
        while not self._stop.wait(draw.uniform(0, 0.3)):  # which leaves the builder a core
            try:
                self._ask(draw)
            except Exception as fault:  # noqa: BLE001 - raised in the test's own thread
                self._faults.append(fault)

    def _check(self):
        if self._faults:
            raise self._faults[0]

    def until(self, condition, seconds=600):
        """The model's first status that meets the condition."""
        deadline, status = time.monotonic() + seconds, None
        while True:
            self._check()
            with contextlib.suppress(UnknownModel):
                if condition(status := model_status(self._model, self._home)):
                    return status
            assert time.monotonic() < deadline, status
            time.sleep(0.5)
