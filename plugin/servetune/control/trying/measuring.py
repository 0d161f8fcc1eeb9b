"""Timing two served copies against each other, as their clients see them."""

from __future__ import annotations

import itertools
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from servetune.control.trying.bench import Bench
from servetune.control.trying.bodies import Body
from servetune.control.trying.progress import Progress
from servetune.hosts.torchserve.client import HEADER, TIMING_HEADER, Reply
from servetune.store.manifests import ORIGINAL

_BLOCK = 20  # requests of one side in a row: both meet the same load, with their weights in cache
_ROUNDS = 8  # requests of each client in a block, so that its thin start and end count little
_LEAST_SECONDS, _LEAST_REQUESTS, _LONGEST = 10.0, 200, 60.0
_ADOPTION = 120.0
_WARM_SECONDS, _WARM_REQUESTS = 3.0, 1000


@dataclass
class Side:
    """What one copy has answered. The n-th replies of two sides are to the same request."""

    replies: list[Reply] = field(default_factory=list)
    seconds: float = 0.0

    def add(self, replies: Sequence[Reply], seconds: float) -> None:
        self.replies += replies
        self.seconds += seconds

    @property
    def answered(self) -> list[Reply]:
        return [reply for reply in self.replies if reply.status == 200]

    def figures(self) -> dict[str, float]:
        times = [1e3 * reply.seconds for reply in self.answered or self.replies]
        p50, p99 = np.percentile(times, [50, 99]).round(3).tolist()
        return {
            "p50_ms": p50,
            "p99_ms": p99,
            "per_second": round(len(self.answered) / self.seconds, 2),
        }

    def engine_share(self) -> float:
        return round(statistics.fmean(map(_by_engine, self.replies)), 4)

    def stages(self) -> dict[str, float] | None:
        """The median milliseconds of each. None for a handler that streams, or calls no module."""
        found = []
        for reply in self.answered:
            timed = re.findall(r"(\w+);dur=([\d.]+)", reply.headers.get(TIMING_HEADER, ""))
            if inside := {stage: float(ms) for stage, ms in timed}:
                found.append({"frontend": 1e3 * reply.seconds - sum(inside.values())} | inside)
        if not found:
            return None
        return {
            stage: round(statistics.median(one[stage] for one in found), 3) for stage in found[0]
        }


def _by_engine(reply: Reply) -> bool:
    return reply.headers.get(HEADER, ORIGINAL) != ORIGINAL


def warm(bench: Bench, name: str, bodies: Sequence[Body], clients: int, tuned: bool) -> None:
    """Until the frontend's code is compiled and, if it is `tuned`, every worker has its engine."""
    started, sent, endless = time.monotonic(), 0, itertools.cycle(bodies)
    adopted = not tuned
    while (spent := time.monotonic() - started) < _ADOPTION:
        wave = list(itertools.islice(endless, max(5, 2 * clients)))
        replies, _ = bench.together(name, wave, clients)
        sent += len(wave)
        if not adopted:
            adopted = sum(map(_by_engine, replies)) >= 0.8 * len(replies)
            workers = bench.status(name).get("workers", ())
            ready = workers and all(w["engine_calls"] or w["problem"] for w in workers)
            adopted = bool(ready) and (adopted or spent > 3 * _WARM_SECONDS)
        elif spent > _WARM_SECONDS or sent >= _WARM_REQUESTS:
            return


def side_by_side(
    bench: Bench, names: Sequence[str], bodies: Sequence[Body], clients: int, progress: Progress
) -> list[Side]:
    """Each gets every request, and the same ones again until the figures can be trusted."""
    sides = {name: Side() for name in names}
    size = _BLOCK if clients == 1 else max(_BLOCK, _ROUNDS * clients)
    endless, sent = itertools.cycle(bodies), 0
    for turn in itertools.count():
        spent = sum(side.seconds for side in sides.values())
        enough = spent > _LONGEST or (spent > _LEAST_SECONDS and sent >= _LEAST_REQUESTS)
        if sent >= len(bodies) and turn >= 2 and enough:
            break
        block = list(itertools.islice(endless, size))
        for name in names[:: -1 if turn % 2 else 1]:
            sides[name].add(*bench.together(name, block, clients))
        sent += size
        progress.count(min(sent, len(bodies)), len(bodies))
    return list(sides.values())


def under_load(
    bench: Bench, name: str, bodies: Sequence[Body], clients: int, seconds: float
) -> Side:
    """One copy alone, for a search. A setting that makes requests fail is only a bad one."""
    side, endless = Side(), itertools.cycle(bodies)
    count = 4 * clients
    while side.seconds < seconds:
        block = list(itertools.islice(endless, count))
        side.add(*bench.together(name, block, clients))
        count = max(
            count, round(1.05 * (seconds - side.seconds) * len(side.replies) / side.seconds)
        )
    return side
