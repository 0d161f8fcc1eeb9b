"""Timing contenders against each other, interleaved, on the recorded mix of shapes."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from servetune.backends.runner import Declined
from servetune.model.route import LoadedRoute
from servetune.traffic.counts import class_shares
from servetune.traffic.layout import shape_class
from servetune.tuning.study import Study

Contender = Callable[[Sequence[Tensor]], object]

_CALLS = 32
_FEWEST_CALLS = 6
_SECONDS = 4.0
_ROUNDS = 3, 15


def draw_calls(study: Study, count: int) -> list[list[Tensor]]:
    """Evenly spaced through the samples by size, each weighted by its class's expected share."""
    calls = sorted(study.calls, key=lambda call: (sum(map(math.prod, call.shapes)), call.hashes[0]))
    classes = [shape_class(call.shapes) for call in calls]
    shares, sampled = class_shares(study.mix()), Counter(classes)
    reached = np.cumsum([shares.get(kind, 0.0) / sampled[kind] for kind in classes])
    picks = np.searchsorted(reached, (np.arange(count) + 0.5) / count * reached[-1])
    return [study.on_device(calls[pick].inputs) for pick in picks]


def stopwatch(run: Contender, inputs: Sequence[Tensor]) -> float:
    """Milliseconds until the outputs are ready."""
    device = inputs[0].device
    started = time.perf_counter()
    run(inputs)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return 1e3 * (time.perf_counter() - started)


def race(study: Study, routes: Sequence[LoadedRoute], threads: int) -> list[float]:
    """Mean milliseconds a call: of the original, and then of each route with its fallbacks.

    Only here does the builder use as many `threads` as the worker: fewer would favour engines.
    """
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return _race(study, routes)
    finally:
        torch.set_num_threads(usual)


def _race(study: Study, routes: Sequence[LoadedRoute]) -> list[float]:
    def as_served(route: LoadedRoute) -> Contender:
        def run(inputs: Sequence[Tensor]) -> None:
            try:
                route(inputs)
            except Declined:
                study.original.as_served(inputs)

        return run

    contenders = [study.original.as_served, *map(as_served, routes)]
    (typical,) = draw_calls(study, 1)
    lap = min(sum(stopwatch(run, typical) for run in contenders) for _ in range(2)) / 1e3
    count = int(min(_CALLS, max(_FEWEST_CALLS, _SECONDS / (_ROUNDS[0] * lap))))
    calls = draw_calls(study, count)
    rounds = int(np.clip(_SECONDS / (count * lap), *_ROUNDS))

    times = np.empty((rounds, len(calls), len(contenders)))
    for turn in range(rounds):
        for index, inputs in enumerate(calls):
            for place in range(len(contenders)):
                which = (place + turn + index) % len(contenders)
                times[turn, index, which] = stopwatch(contenders[which], inputs)
    # The builder runs at low priority, so noise only ever adds time.
    return [float(mean) for mean in np.quantile(times, 0.2, axis=0, method="lower").mean(axis=0)]
