"""Timed calls and other threads' work take turns, since that work would hold the interpreter."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

_QUIET = 0.25  # seconds with no timed call, after which a race is taken to have ended


class Turns:
    """Timed calls go first: calibration takes minutes, and a finished engine should not wait."""

    def __init__(self) -> None:
        self._one_worker, self._changed = threading.Lock(), threading.Condition()
        self._worker: int | None = None
        self._timed = 0
        """Calls that are under way, or wait for the worker."""
        self._ended = 0
        """How many calls have been timed."""

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        try:
            with self._changed:
                self._timed += 1
                self._changed.wait_for(lambda: self._worker is None)
            yield
        finally:
            with self._changed:
                self._timed, self._ended = self._timed - 1, self._ended + 1

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """One thread at a time, also while it gives way."""
        with self._one_worker:
            self._take(after_a_pause=False)
            try:
                yield
            finally:
                self._leave()

    def give_way(self) -> None:
        """Between two steps of long work: let a race that waits run to its end."""
        if self._timed and self._worker == threading.get_ident():
            self._leave()
            self._take(after_a_pause=True)

    def _take(self, after_a_pause: bool) -> None:
        ended = None
        while True:
            with self._changed:
                if not self._timed and (ended == self._ended or not after_a_pause):
                    self._worker = threading.get_ident()
                    return
                ended = self._ended
            time.sleep(_QUIET)

    def _leave(self) -> None:
        with self._changed:
            self._worker = None
            self._changed.notify_all()


TURNS = Turns()
