"""How much of the handler's time its modules take, measured on some of the requests."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterator

_AT_FIRST = 256  # requests that are all timed
_EVERY = 16
_KEPT = 128

Lap = tuple[str, float, float]
"""A call's module, seconds, and speed-up over the original."""


class Stopwatch:
    def __init__(self) -> None:
        self._requests = 0
        self._rests: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT))

    @contextlib.contextmanager
    def timing(self) -> Iterator[list[Lap] | None]:
        """Around a request. If it is to be timed, gives the list for its calls."""
        self._requests += 1
        laps: list[Lap] | None = None
        if self._requests <= _AT_FIRST or self._requests % _EVERY == 0:
            laps, started = [], time.perf_counter()
        yield laps
        if laps:
            whole = time.perf_counter() - started
            for module in {module for module, _, _ in laps}:
                own = [(seconds, speedup) for name, seconds, speedup in laps if name == module]
                outside = whole - sum(seconds for seconds, _ in own)
                as_original = sum(seconds * speedup for seconds, speedup in own)
                self._rests[module].append(max(0.0, outside) / max(as_original, 1e-9))

    def rest(self) -> dict[str, float]:
        """By module: what the handler spends outside it, in units of the original's time."""
        rests = {module: list(found) for module, found in list(self._rests.items())}
        return {module: statistics.median(found) for module, found in rests.items() if found}
