"""Timing contenders against each other, interleaved, on the recorded mix of shapes."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from servetune.backends.runner import Declined
from servetune.model.route import LoadedRoute
from servetune.traffic.counts import class_shares
from servetune.traffic.layout import shape_class
from servetune.tuning.original.samples import Samples
from servetune.tuning.turns import TURNS

Contender = Callable[[Sequence[Tensor]], object]

_CALLS = 32
_SECONDS = 4.0
_ROUNDS = 5, 40
_USUAL, _LEAST = (6, 5), (2, 3)  # the fewest calls and rounds; and those of a race that is long
_LONG = 30.0  # seconds
_FIRST_ROUNDS = 2
_HOPELESS = 1.5  # times the holder's time, on every call
_OUTCLASSED = 2.0  # times each engine's time
_WORTH_TWO = 0.95  # of the time that the better engine takes alone
_RESAMPLINGS = 200
_QUICK = 0.2  # the quantile of a call's times that counts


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


def size_of(inputs: Sequence[Tensor]) -> int:
    return sum(tensor.numel() for tensor in inputs)


def plan(lap: float) -> tuple[int, int]:
    """How many calls and rounds, if all contenders take `lap` seconds for one call.

    The longer a call, the less of its time is noise.
    """
    if math.prod(_USUAL) * lap > _LONG:
        return max(_LEAST[0], min(_USUAL[0], int(_LONG / (_LEAST[1] * lap)))), _LEAST[1]
    calls = int(np.clip(_SECONDS / (_ROUNDS[0] * lap), _USUAL[0], _CALLS))
    return calls, int(np.clip(_SECONDS / (calls * lap), *_ROUNDS))


class Division(NamedTuple):
    """Of the calls between two engines."""

    small: int
    """Which of the two takes the calls up to `size`."""
    size: int


def divide(sizes: Sequence[int], ms: np.ndarray) -> Division | None:
    """From times by call and engine, in the order of size. None if one engine is enough."""
    ways = [
        (ms[:cut, small].sum() + ms[cut:, 1 - small].sum(), small, (below + above) // 2)
        for cut, (below, above) in enumerate(zip(sizes, sizes[1:]), 1)
        for small in (0, 1)
        if below < above
    ]
    least, small, size = min(ways, default=(math.inf, 0, 0))
    return Division(small, size) if least < _WORTH_TWO * ms.sum(axis=0).min() else None


def stopwatch(run: Contender, inputs: Sequence[Tensor]) -> float:
    """Milliseconds until the outputs are ready."""
    device = inputs[0].device
    with TURNS.timing():
        started = time.perf_counter()
        run(inputs)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return 1e3 * (time.perf_counter() - started)


class Race:
    """The original, and then each route with its fallbacks. Making one runs it.

    A second route is the one that serves, and the race ends early if the first is far behind it.
    An original that is far behind both runs only in the first third of the rounds.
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
        self._retired: np.ndarray | None = None
        """The original's time for each call, once it runs no more."""
        self._calls = draw_calls(samples, 1)
        if (lap := self._round(0).sum() / 1e3) < _SECONDS:
            lap = min(lap, self._round(1).sum() / 1e3)
        count, self._length = plan(lap)
        self._calls = draw_calls(samples, count)
        self._run(_FIRST_ROUNDS)
        best = np.min(self._rounds, axis=0)
        if len(routes) < 2 or (best[:, 1] < _HOPELESS * best[:, 2]).any():
            self._run(self._length - _FIRST_ROUNDS)

    def extend(self) -> None:
        """Run as many rounds again."""
        self._run(self._length)

    def _run(self, rounds: int) -> None:
        third = max(_FIRST_ROUNDS, math.ceil(self._length / 3))
        for _ in range(rounds):
            self._rounds.append(self._round(len(self._rounds)))
            if len(self._contenders) > 2 and len(self._rounds) == third:
                ms = _quick(np.array(self._rounds), 0)
                if ms[:, 0].sum() > _OUTCLASSED * ms[:, 1:].sum(axis=0).max():
                    self._retired = ms[:, 0]

    def _round(self, turn: int) -> np.ndarray:
        """Each makes all its calls in a row: a worker too has one engine's weights in cache."""
        contenders, running = self._contenders, list(range(len(self._contenders)))
        times = np.empty((len(self._calls), len(contenders)))
        if self._retired is not None:
            times[:, running.pop(0)] = self._retired
        usual = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            for which in np.roll(running, turn):
                for index in np.roll(range(len(self._calls)), turn):
                    times[index, which] = stopwatch(contenders[which], self._calls[index])
        finally:
            torch.set_num_threads(usual)
        return times

    def results(self) -> np.ndarray:
        return estimates(np.array(self._rounds))

    def division(self) -> Division | None:
        """Between its two routes, if each is clearly the faster for some sizes of call."""
        ms = _quick(np.array(self._rounds), 0)[:, 1:]
        return divide([size_of(inputs) for inputs in self._calls], ms)


def estimates(times: np.ndarray) -> np.ndarray:
    """From times by round, call and contender: for each contender, its mean time a call.

    First comes the estimate, and then what it is under each resampling of the rounds.
    """
    rounds = len(times)
    drawn = np.random.default_rng(0).integers(rounds, size=(_RESAMPLINGS, rounds))
    picked = times[np.vstack([np.arange(rounds), drawn])]
    return np.asarray(_quick(picked, 1).mean(axis=1).T)


def _quick(times: np.ndarray, rounds_axis: int) -> np.ndarray:
    """The builder runs at low priority, so noise only adds time, and the quick rounds are true."""
    return np.asarray(np.quantile(times, _QUICK, axis=rounds_axis, method="lower"))
