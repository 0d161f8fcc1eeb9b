"""Choosing the fixed shapes that calls are padded up to."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from servetune.model.route import LoadedRoute
from servetune.traffic.envelope import Envelope
from servetune.traffic.fitting import Points, choose_buckets
from servetune.traffic.layout import BATCH, Sizes
from servetune.traffic.padding import Padding
from servetune.tuning.judging.race import Contender, draw_calls, stopwatch
from servetune.tuning.original.samples import Samples
from servetune.tuning.shapes.proved import ProvedShapes
from servetune.versions import zip_equal

MOST_PLANS = 24

_FIRST_PLANS = 3
_MOST_PROFILES = 12  # of one plan, for each of which TensorRT times its kernels anew
_LENGTH_STEP = 8
_TRIES = 6
_ROUNDS = 9, 500
_SECONDS = 3.0
_WORTH_MORE = 0.97  # of the time that the first shapes take
_WORTH_GRAPHS = 0.25  # of the calls

Cost = Callable[[Sizes], float]

log = logging.getLogger("servetune")


class Buckets:
    """`padding` says which axes may be padded, and `points` how often each size is seen."""

    def __init__(
        self,
        padding: Padding,
        points: Points,
        envelope: Envelope,
        samples: Samples,
        proved: ProvedShapes,
    ) -> None:
        self._padding, self._points, self._envelope = padding, points, envelope
        self._samples, self._proved, self._wide = samples, proved, envelope.boxes[-1]
        self._steps = [
            None if axis not in padding.axes else 1 if axis == BATCH else _LENGTH_STEP
            for axis in padding.layout.axes
        ]
        self._runs = functools.cache(lambda sizes: bool(proved.answer(proved.example(sizes))))
        self._too_large = math.inf

    def first(self, room: int) -> Padding:
        """A few, but at most `room`, for an engine that is soon built. Nothing is timed on one."""
        chosen, largest = self._covering(min(_FIRST_PLANS, max(1, room))), self._wide.max
        whole = self._allowed(largest) and self._with([largest]).covers(self._wide)
        if len(chosen) < room and whole and self._is_cheap(largest):
            chosen.append(largest)
        return self._with(chosen or [self._wide.opt])

    def for_graphs(self, memory: int, widest: bool) -> Padding | None:
        """Many, where each costs only a CUDA graph. None if they would hold few of the calls.

        Half of `memory` is for the scratch memory that they share, and half for their buffers.
        """
        usual, largest = self._elements(self._wide.opt), self._wide.max
        scratch, buffers = (size / usual for size in self._memory_of(self._wide.opt))
        self._too_large = memory / 2 / max(scratch, 1)
        whole = widest and self._allowed(largest) and self._with([largest]).covers(self._wide)
        spare = [largest] if whole and self._runs(largest) else []
        chosen = self._choose(
            padded_cost=lambda sizes: usual + self._elements(sizes),
            plain_cost=lambda _: 10.0 * self._elements(largest),
            limit=MOST_PLANS - len(spare),
            memory=lambda sizes: buffers * self._elements(sizes),
            budget=memory / 2 - buffers * sum(map(self._elements, spare)),
        )
        found = self._with([*chosen, *spare])
        return found if self._mean(found, lambda _: 1, lambda _: 0) > _WORTH_GRAPHS else None

    def _memory_of(self, sizes: Sizes) -> tuple[float, int]:
        """The scratch memory of a call in 16 bits, going by the original's, and its buffers."""
        inputs, device = self._proved.example(sizes), self._samples.original.device
        torch.cuda.reset_peak_memory_stats(device)
        outputs = self._proved.answer(inputs, needed=True) or []
        peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        return peak / 2, sum(tensor.nbytes for tensor in (*inputs, *inputs, *outputs))

    def best_share(self) -> float:
        """The share of the calls that as many shapes as may be built would hold."""
        return self._mean(self._with(self._covering(MOST_PLANS)), lambda _: 1, lambda _: 0)

    def by_cost(
        self, loaded: LoadedRoute, memory: int, each: int, gain: float = 1
    ) -> Padding | None:
        """From timings of a first engine. None unless others would be `gain` times as fast.

        They may take `memory` bytes, and each takes `each` besides its buffers.
        """
        first = loaded.route.padding
        probes = self._probes(first)
        if not probes:
            return None
        plain = _times(self._samples.original.as_served if first else loaded, probes)
        while loaded.runner.maintain():
            pass
        sizes = [max(tensor.numel() for tensor in call) for call in probes]
        held = [loaded.runner.memory_for(tuple(t.shape for t in call)) for call in probes]
        replayed = _times(loaded, probes, _SECONDS)
        log.info("Inputs of %s values take %s ms.", sizes, np.round(replayed, 3).tolist())
        padded, unpadded, buffers = (self._curve(sizes, one) for one in (replayed, plain, held))
        spare = [self._wide.max] if first and first.covers(self._wide) else []

        def needs(sizes: Sizes) -> float:
            return each + buffers(sizes)

        def otherwise(sizes: Sizes) -> float:
            # Kernels for a wide profile are slower than those for a fixed shape.
            return min([max(unpadded(sizes), 1.25 * padded(sizes)), *map(padded, spare)])

        chosen = self._choose(
            padded_cost=padded,
            plain_cost=otherwise,
            limit=(MOST_PLANS if first else _MOST_PROFILES) - len(spare),
            memory=needs,
            budget=memory - sum(map(needs, spare)),
        )
        found = self._with([*chosen, *spare])
        before = self._mean(first, padded, otherwise) if first else math.inf
        after = self._mean(found, padded, otherwise)
        saves = found.buckets and after < _WORTH_MORE * before and gain * after < before
        return found if saves else None

    def _with(self, buckets: Iterable[Sizes]) -> Padding:
        ordered = sorted(set(buckets), key=lambda sizes: (self._elements(sizes), sizes))
        return self._padding.but(buckets=tuple(ordered))

    def _allowed(self, sizes: Sizes) -> bool:
        return self._elements(sizes) < self._too_large and self._envelope.meets_conditions(sizes)

    def _choose(self, **costs: Any) -> list[Sizes]:
        """Only shapes that the original runs: most rows with most length may fit no memory."""
        for _ in range(_TRIES):
            chosen = choose_buckets(
                self._points, self._wide, self._steps, allowed=self._allowed, **costs
            )
            if all(map(self._runs, chosen)):
                break
            self._too_large = min(self._elements(s) for s in chosen if not self._runs(s))
        return list(filter(self._runs, chosen))

    def _elements(self, sizes: Sizes) -> int:
        return max(map(math.prod, self._padding.layout.shapes(sizes)))

    def _covering(self, limit: int) -> list[Sizes]:
        """Shapes that hold the most calls, and then add the least padding."""
        unheld = 10.0 * self._elements(self._wide.max)
        return self._choose(padded_cost=self._elements, plain_cost=lambda _: unheld, limit=limit)

    def _is_cheap(self, sizes: Sizes) -> bool:
        """Whether the original is hardly slower at these sizes than at the usual ones.

        Then an engine of these sizes is faster than the original even on a small call.
        """
        if not self._runs(sizes):
            return False
        calls = [self._proved.example(one) for one in (self._wide.opt, sizes)]
        usual, large = _times(
            self._samples.original.as_served, [*map(self._samples.on_device, calls)]
        )
        return large < 2 * usual

    def _probes(self, first: Padding | None) -> list[list[Tensor]]:
        if first:
            return [self._samples.on_device(self._proved.example(sizes)) for sizes in first.buckets]
        drawn = draw_calls(self._samples, 40)
        calls = [call for call in drawn if self._envelope.admits(tuple(t.shape for t in call))]
        return calls[:1] + calls[len(calls) // 2 :][:1] + calls[-1:]

    def _mean(self, padding: Padding, padded: Cost, otherwise: Cost) -> float:
        layout, total = padding.layout, 0.0
        for sizes, weight in self._points.items():
            bucket = padding.bucket(layout.shapes(sizes))
            total += weight * (padded(layout.sizes(bucket) or ()) if bucket else otherwise(sizes))
        return total / (sum(self._points.values()) or 1)

    def _curve(self, elements: Sequence[int], values: Sequence[float]) -> Cost:
        line = interpolation(dict(zip_equal(elements, values)))
        return lambda sizes: line(self._elements(sizes))


def _times(run: Contender, calls: Sequence[Sequence[Tensor]], seconds: float = 0) -> list[float]:
    """The calls take turns, as in traffic: a change of shape may cost more than the call.

    While another process uses the GPU, all sizes seem to take equally long. It may take
    `seconds` to meet a quiet moment.
    """
    rounds: list[list[float]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < _ROUNDS[0] or (len(rounds) < _ROUNDS[1] and time.monotonic() < deadline):
        rounds.append([stopwatch(run, call) for call in calls])
    return [float(least) for least in np.min(rounds, axis=0)]


def interpolation(points: dict[int, float]) -> Callable[[int], float]:
    """Through the points, always rising, and on at both ends: down to half of the first."""
    x, y = np.array(sorted(points.items()), dtype=float).T
    y = np.maximum.accumulate(y) * (1 + 0.02 * x / x[-1])
    slopes = np.diff(y) / np.diff(x) if len(x) > 1 else y / x
    origin = max(y[0] - slopes[0] * x[0], y[0] / 2)
    return lambda at: float(np.interp(at, [0, *x], [origin, *y]) + slopes[-1] * max(0, at - x[-1]))
