"""Choosing the shapes to pad up to, from timings of an engine that does not pad."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from servetune.model.route import LoadedRoute
from servetune.traffic.fitting import Points, choose_buckets
from servetune.traffic.layout import BATCH, Sizes
from servetune.traffic.padding import Padding
from servetune.tuning.race import draw_calls, stopwatch
from servetune.tuning.study import Study

_MOST_BUCKETS = 12
_LENGTH_STEP = 8
_TIMINGS = 9


def with_buckets(
    padding: Padding, study: Study, loaded: LoadedRoute, points: Points, memory: int, each: int
) -> Padding | None:
    """None if no fixed shape would save time. A shape takes `each` bytes besides its buffers."""
    envelope = loaded.route.envelope
    layout = envelope.layout

    def elements(sizes: Sizes) -> int:
        return max(map(math.prod, layout.shapes(sizes)))

    calls = [c for c in draw_calls(study, 40) if envelope.admits(tuple(t.shape for t in c))]
    probes = {
        max(t.numel() for t in call): call
        for call in calls[:1] + calls[len(calls) // 2 :][:1] + calls[-1:]
    }
    if not probes:
        return None
    plain, replayed, scratch = [], [], []
    for call in probes.values():
        plain.append(min(stopwatch(loaded, call) for _ in range(_TIMINGS)))
        while loaded.runner.maintain():
            pass
        replayed.append(min(stopwatch(loaded, call) for _ in range(_TIMINGS)))
        scratch.append(each + loaded.runner.memory_for(tuple(t.shape for t in call)))

    def curve(values: Sequence[float]) -> Callable[[Sizes], float]:
        line = _interpolation(list(probes), values)
        return lambda sizes: line(elements(sizes))

    steps = [
        None if axis not in padding.axes else 1 if axis == BATCH else _LENGTH_STEP
        for axis in layout.axes
    ]
    padded_cost, enqueued_cost = curve(replayed), curve(plain)
    chosen = choose_buckets(
        points,
        envelope.boxes[-1],
        steps,
        padded_cost=padded_cost,
        # An earlier race may have left a probe with a graph, and its timing then tells nothing.
        plain_cost=lambda sizes: max(enqueued_cost(sizes), 1.25 * padded_cost(sizes)),
        limit=_MOST_BUCKETS,
        memory=curve(scratch),
        budget=memory - loaded.route.artifact.size,
    )
    buckets = tuple(sizes for sizes in chosen if envelope.meets_conditions(sizes))
    return padding.but(buckets=buckets) if buckets else None


def _interpolation(xs: Sequence[int], ys: Sequence[float]) -> Callable[[int], float]:
    """Through the points, never falling, and on past the last at the last slope."""
    order = np.argsort(xs)
    x = np.array(xs, dtype=float)[order]
    y = np.maximum.accumulate(np.array(ys, dtype=float)[order]) * (1 + 0.02 * x / x[-1])
    slope = (y[-1] - y[-2]) / (x[-1] - x[-2]) if len(x) > 1 else y[-1] / x[-1]
    return lambda at: float(np.interp(at, x, y) + slope * max(0.0, at - x[-1]))
