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
from servetune.tuning.original.samples import Samples

Contender = Callable[[Sequence[Tensor]], object]

_CALLS = 32
_FEWEST_CALLS = 6
_SECONDS = 4.0
_ROUNDS = 5, 40
_RESAMPLINGS = 200


def draw_calls(samples: Samples, count: int) -> list[list[Tensor]]:
    """Evenly spaced through the samples by size, each weighted by its class's expected share."""
    calls = sorted(
        samples.calls, key=lambda call: (sum(map(math.prod, call.shapes)), call.hashes[0])
    )
    classes = [shape_class(call.shapes) for call in calls]
    shares, sampled = class_shares(samples.mix()), Counter(classes)
    reached = np.cumsum([shares.get(kind, 0.0) / sampled[kind] for kind in classes])
    picks = np.searchsorted(reached, (np.arange(count) + 0.5) / count * reached[-1])
    return [samples.on_device(calls[pick].inputs) for pick in picks]


def stopwatch(run: Contender, inputs: Sequence[Tensor]) -> float:
    """Milliseconds until the outputs are ready."""
    device = inputs[0].device
    started = time.perf_counter()
    run(inputs)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return 1e3 * (time.perf_counter() - started)


class Race:
    """The original, and then each route with its fallbacks. Making one runs it.

    Only here does the builder use as many `threads` as the worker: fewer would favour engines.
    """

    def __init__(self, samples: Samples, routes: Sequence[LoadedRoute], threads: int) -> None:
        def as_served(route: LoadedRoute) -> Contender:
            def run(inputs: Sequence[Tensor]) -> None:
                try:
                    route(inputs)
                except Declined:
                    samples.original.as_served(inputs)

            return run

        self._contenders = [samples.original.as_served, *map(as_served, routes)]
        self._threads = threads
        self._rounds: list[np.ndarray] = []
        self._calls = draw_calls(samples, 1)
        lap = min(self._round(turn).sum() for turn in range(2)) / 1e3
        count = int(min(_CALLS, max(_FEWEST_CALLS, _SECONDS / (_ROUNDS[0] * lap))))
        self._calls = draw_calls(samples, count)
        self._length = int(np.clip(_SECONDS / (count * lap), *_ROUNDS))
        self.extend()

    def extend(self) -> None:
        """Run as many rounds again."""
        done = len(self._rounds)
        self._rounds += [self._round(turn) for turn in range(done, done + self._length)]

    def _round(self, turn: int) -> np.ndarray:
        contenders = self._contenders
        times = np.empty((len(self._calls), len(contenders)))
        usual = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            for index, inputs in enumerate(self._calls):
                for place in range(len(contenders)):
                    which = (place + turn + index) % len(contenders)
                    times[index, which] = stopwatch(contenders[which], inputs)
        finally:
            torch.set_num_threads(usual)
        return times

    def results(self) -> np.ndarray:
        return estimates(np.array(self._rounds))


def estimates(times: np.ndarray) -> np.ndarray:
    """From times by round, call and contender: for each contender, its mean time a call.

    First comes the estimate, and then what it is under each resampling of the rounds. The builder
    runs at low priority, so noise only ever adds time, and the quicker rounds are the true ones.
    """
    rounds = len(times)
    drawn = np.random.default_rng(0).integers(rounds, size=(_RESAMPLINGS, rounds))
    picked = times[np.vstack([np.arange(rounds), drawn])]
    return np.asarray(np.quantile(picked, 0.2, axis=1, method="lower").mean(axis=1).T)
