"""Where the handler's time goes, measured on some of the requests."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from servetune.store.records import RequestTimes

_AT_FIRST = 256  # requests that are all timed
_EVERY = 16
_KEPT = 128


class Lap(NamedTuple):
    """One call of a module."""

    module: str
    started: float
    seconds: float
    speedup: float
    """Of whoever answered, over the original."""


class Stages(NamedTuple):
    """One request's seconds in the handler."""

    preprocessing: float
    """Until the first call of a tuned module."""
    model: float
    postprocessing: float
    """Between those calls, and after them."""


def stages(laps: Sequence[Lap], started: float, ended: float) -> Stages:
    """Calls that overlap, from several threads, count once."""
    first = reached = min((lap.started for lap in laps), default=ended)
    model = 0.0
    for lap in sorted(laps, key=lambda lap: lap.started):
        end = min(ended, lap.started + lap.seconds)
        model += max(0.0, end - max(reached, lap.started))
        reached = max(reached, end)
    return Stages(first - started, model, max(0.0, ended - first - model))


class Stopwatch:
    def __init__(self) -> None:
        self.times_all = False
        self.latest: Stages | None = None
        """Of the request that ended last, if it was timed."""
        self._requests = 0
        self._rests: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._recent: deque[tuple[Stages, float]] = deque(maxlen=_KEPT)
        """Each with the speed-up of its model stage."""

    def restart(self) -> None:
        """For when another engine serves."""
        self._requests = 0
        self._recent.clear()

    @contextlib.contextmanager
    def timing(self) -> Iterator[list[Lap] | None]:
        """Around a request. If it is to be timed, gives the list for its calls."""
        self._requests += 1
        self.latest = laps = None
        if self.times_all or self._requests <= _AT_FIRST or self._requests % _EVERY == 0:
            laps, started = list[Lap](), time.perf_counter()
        yield laps
        if laps:
            ended = time.perf_counter()
            self.latest = stages(laps, started, ended)
            spent, as_original = _sums(laps)
            self._recent.append((self.latest, as_original / max(spent, 1e-9)))
            for module in {lap.module for lap in laps}:
                spent, as_original = _sums([lap for lap in laps if lap.module == module])
                outside = max(0.0, ended - started - spent)
                self._rests[module].append(outside / max(as_original, 1e-9))

    def rest(self) -> dict[str, float]:
        """By module: what the handler spends outside it, in units of the original's time."""
        rests = {module: list(found) for module, found in list(self._rests.items())}
        return {module: statistics.median(found) for module, found in rests.items() if found}

    def summary(self) -> RequestTimes | None:
        if not (recent := list(self._recent)):
            return None
        after = statistics.median(sum(one) for one, _ in recent)
        before = statistics.median(sum(one) + (times - 1) * one.model for one, times in recent)
        medians = [statistics.median(stage) for stage in zip(*(one for one, _ in recent))]
        shares = (round(stage / (sum(medians) or 1), 4) for stage in medians)
        return RequestTimes(
            before_ms=round(1e3 * before, 3),
            after_ms=round(1e3 * after, 3),
            **dict(zip(("preprocessing_share", "module_share", "postprocessing_share"), shares)),
        )


def _sums(laps: Sequence[Lap]) -> tuple[float, float]:
    """The seconds that they took, and that the original would have."""
    return sum(lap.seconds for lap in laps), sum(lap.seconds * lap.speedup for lap in laps)
