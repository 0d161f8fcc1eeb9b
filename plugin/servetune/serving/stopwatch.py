"""How much of the handler's time its modules take, measured on some of the requests."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict, deque

_AT_FIRST = 256  # requests that are all timed
_EVERY = 16
_KEPT = 128


class Stopwatch:
    """A context manager around each call of the handler."""

    def __init__(self) -> None:
        self.laps: list[tuple[str, float, float]] | None = None
        """While a request is timed, each call's module, seconds, and speed-up over the original."""
        self._requests = 0
        self._started = 0.0
        self._rests: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT))

    def __enter__(self) -> None:
        self._requests += 1
        if self._requests <= _AT_FIRST or self._requests % _EVERY == 0:
            self.laps, self._started = [], time.perf_counter()

    def __exit__(self, *_: object) -> None:
        laps, self.laps = self.laps, None
        if laps:
            whole = time.perf_counter() - self._started
            for module in {module for module, _, _ in laps}:
                own = [(seconds, speedup) for name, seconds, speedup in laps if name == module]
                outside = whole - sum(seconds for seconds, _ in own)
                as_original = sum(seconds * speedup for seconds, speedup in own)
                self._rests[module].append(max(0.0, outside) / max(as_original, 1e-9))

    def rest(self) -> dict[str, float]:
        """By module: what the handler spends outside it, in units of the original's time."""
        rests = {module: list(found) for module, found in list(self._rests.items())}
        return {module: statistics.median(found) for module, found in rests.items() if found}
