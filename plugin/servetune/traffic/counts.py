"""Counts of the shapes that a signature was called with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from servetune.data import Data
from servetune.traffic.layout import Shapes, shape_class

MAX_SHAPES = 4096
_RECENT_WEIGHT = 0.9

Pairs = tuple[tuple[Shapes, int], ...]


class ShapeCounts(Data):
    """One worker's exact counts: since it started, and over its latest calls."""

    total: Pairs = ()
    recent: Pairs = ()
    updated: float = 0.0


def merge(counts: Iterable[Pairs]) -> Counter[Shapes]:
    merged: Counter[Shapes] = Counter()
    for pairs in counts:
        merged.update(dict(pairs))
    return merged


def expected_mix(workers: Iterable[ShapeCounts], horizon: float = 600) -> dict[Shapes, float]:
    """The share of calls that each shape is expected to have: mostly what it had lately.

    A worker's latest calls count only if it saw traffic within `horizon` seconds of the newest.
    """
    workers = list(workers)
    newest = max((worker.updated for worker in workers), default=0.0)
    recent = merge(w.recent for w in workers if w.updated >= newest - horizon)
    total = merge(worker.total for worker in workers)
    mix: dict[Shapes, float] = {}
    for counts, weight in ((recent, _RECENT_WEIGHT), (total, 1 - _RECENT_WEIGHT)):
        calls = sum(counts.values())
        for shapes, count in counts.items():
            mix[shapes] = mix.get(shapes, 0.0) + weight * count / calls
    return mix


def class_shares(counts: Mapping[Shapes, float]) -> dict[str, float]:
    """The share of the calls in each class of shapes."""
    total = sum(counts.values())
    shares: dict[str, float] = {}
    for shapes, count in counts.items():
        name = shape_class(shapes)
        shares[name] = shares.get(name, 0.0) + count / total
    return shares
