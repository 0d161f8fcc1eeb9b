"""Profiles and padded shapes, fitted to shape counts. Pure functions."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from servetune.errors import ServeTuneError
from servetune.traffic.layout import BATCH, ROWS, Box, Layout, Shapes, Sizes, find_layout
from servetune.traffic.profile import Profile
from servetune.versions import zip_equal

Points = Mapping[Sizes, float]

_HEADROOM = 1.25
_WORTH_A_PROFILE = 0.1  # mean octaves from opt that one more profile must save
_SMALLEST_SHARE = 0.03  # of the calls, for a profile of their own
_WIDE_BATCH = 8
_GRID_LIMIT = 1500  # padded shapes that are compared
_GRID_KINDS = 64


def fit_profiles(
    shape_counts: Iterable[tuple[Mapping[str, Sequence[int]], int]], max_profiles: int = 4
) -> list[Profile]:
    """Fit profiles to `({input: shape}, number of calls)` pairs.

    Each cluster of shapes gets a profile with headroom and its median as `opt`. The last profile
    is a wide one that holds every shape seen. Axes that were always equal stay equal, and the
    leading axis may vary even if it never did.
    """
    if max_profiles < 1:
        raise ServeTuneError(f"max_profiles is {max_profiles}. Allow at least 1.")
    counts: Counter[Shapes] = Counter()
    ranks: dict[str, int] | None = None
    for named, count in shape_counts:
        found = {name: len(shape) for name, shape in named.items()}
        ranks = ranks or found
        if found != ranks:
            raise ServeTuneError(
                f"One call has inputs of rank {found} and another {ranks}. "
                "Fit profiles for each set of inputs and ranks separately."
            )
        if count > 0:
            counts[tuple(tuple(map(int, named[name])) for name in ranks)] += count
    if not counts or not ranks:
        raise ServeTuneError("There are no shapes to fit profiles to. Give at least one call.")
    layout = find_layout(list(ranks), counts)
    points = layout.points(counts)
    boxes = fit_boxes(points, wide_box(layout, points, covering=1.0), max_profiles)
    return [layout.profile(box) for box in boxes]


def wide_box(layout: Layout, points: Points, covering: float = 0.999) -> Box:
    """From 1 to twice the size that covers this share of the calls, on every axis."""
    least = _quantile(points, 0.0)
    high = [
        max(2 * size, _WIDE_BATCH if axis in (BATCH, ROWS) else 1)
        for axis, size in zip_equal(layout.axes, _quantile(points, covering))
    ]
    return Box(tuple(min(1, size) for size in least), _quantile(points, 0.5), tuple(high))


def clip(sizes: Iterable[float], box: Box) -> Sizes:
    """The nearest sizes inside the box."""
    return tuple(int(min(max(s, a), b)) for s, a, b in zip_equal(sizes, box.min, box.max))


def fit_boxes(points: Points, wide: Box, limit: int) -> list[Box]:
    """At most `limit` boxes inside `wide`, which comes last."""
    points = {sizes: n for sizes, n in points.items() if clip(sizes, wide) == sizes}
    if limit == 1 or not points or wide.min == wide.max:
        return [wide]
    total = sum(points.values())
    clusters: list[Points] = [points]
    while len(clusters) < limit - 1:
        splits = [(*_best_split(cluster, total), i) for i, cluster in enumerate(clusters)]
        saved, halves, index = max(splits, key=lambda split: split[0])
        if saved < _WORTH_A_PROFILE * total:
            break
        clusters[index : index + 1] = halves
    boxes = sorted({_around(cluster, wide) for cluster in clusters}, key=lambda box: box.opt)
    return [*(box for box in boxes if (box.min, box.max) != (wide.min, wide.max)), wide]


def _around(cluster: Points, wide: Box) -> Box:
    low, high = _quantile(cluster, 0.005), _quantile(cluster, 0.995)
    room = [1 if a == b else _HEADROOM for a, b in zip_equal(low, high)]
    return Box(
        clip((size / r for size, r in zip_equal(low, room)), wide),
        _quantile(cluster, 0.5),
        clip((math.ceil(size * r) for size, r in zip_equal(high, room)), wide),
    )


def _quantile(points: Points, share: float) -> Sizes:
    weights = np.array(list(points.values()), dtype=float)
    result = []
    for column in np.array(list(points), dtype=np.int64).T:
        order = np.argsort(column)
        reached = np.cumsum(weights[order])
        result.append(int(column[order[np.searchsorted(reached, share * reached[-1])]]))
    return tuple(result)


def _scatter(points: Points) -> float:
    """Octaves between the calls and their median, summed."""
    octaves = np.log2(np.maximum([_quantile(points, 0.5), *points], 1))
    return float(np.abs(octaves[1:] - octaves[0]).sum(axis=1) @ list(points.values()))


def _best_split(cluster: Points, total: float) -> tuple[float, list[Points]]:
    best: tuple[float, list[Points]] = (0.0, [cluster])
    whole = _scatter(cluster)
    for axis in range(len(next(iter(cluster)))):
        values = sorted({sizes[axis] for sizes in cluster})
        gaps = sorted(zip(values, values[1:]), key=lambda pair: pair[0] / pair[1])
        for edge in {*values[:: len(values) // 16 + 1], *(low for low, _ in gaps[:4])}:
            halves: list[Points] = [
                {sizes: n for sizes, n in cluster.items() if (sizes[axis] <= edge) == lower}
                for lower in (True, False)
            ]
            if min(sum(half.values()) for half in halves) >= _SMALLEST_SHARE * total:
                saved = whole - sum(map(_scatter, halves))
                best = max(best, (saved, halves), key=lambda split: split[0])
    return best


def choose_buckets(
    points: Points,
    wide: Box,
    steps: Sequence[int | None],
    *,
    padded_cost: Callable[[Sizes], float],
    plain_cost: Callable[[Sizes], float],
    limit: int,
    memory: Callable[[Sizes], float] = lambda sizes: 0.0,
    budget: float = math.inf,
    allowed: Callable[[Sizes], bool] = lambda sizes: True,
) -> list[Sizes]:
    """The fixed shapes, to pad calls up to, that give the least expected latency.

    `steps` says to what multiple each axis is padded; None forbids padding it. A call costs
    `padded_cost` of the cheapest chosen shape that holds it, or its own `plain_cost`. Shapes are
    added greedily and then exchanged, while one saves 0.3% and `memory` sums to at most `budget`.
    Where a multiple is not `allowed`, the calls' own sizes are on offer too.
    """
    points = {sizes: n for sizes, n in points.items() if clip(sizes, wide) == sizes}
    grid = _grid(points, wide, steps) if points else []
    if not all(map(allowed, grid)):
        own = sorted(points, key=lambda sizes: -points[sizes])[:_GRID_LIMIT]
        grid = list(filter(allowed, dict.fromkeys([*grid, *own])))
    if not grid:
        return []
    calls, weights = np.array(list(points), dtype=np.int64), np.array(list(points.values()))
    shapes = np.array(grid, dtype=np.int64)[:, None, :]
    exact = np.array([step is None for step in steps], dtype=bool)
    holds = np.where(exact, shapes == calls, shapes >= calls).all(axis=2)
    plain = np.array([plain_cost(sizes) for sizes in points], dtype=float)
    costs = np.where(holds, np.array([padded_cost(sizes) for sizes in grid])[:, None], plain)
    needs = np.array([memory(sizes) for sizes in grid])

    def best_addition(others: list[int]) -> tuple[int, float]:
        now = np.vstack([plain, costs[others]]).min(axis=0)
        after = np.minimum(costs, now) @ weights
        after[needs + needs[others].sum() > budget] = math.inf
        index = int(after.argmin())
        return index, 1 - after[index] / (now @ weights)

    chosen: list[int] = []
    while len(chosen) < limit:
        index, saving = best_addition(chosen)
        if not saving >= 0.003:
            break
        chosen.append(index)
    for position in [*range(len(chosen))] * 2:
        chosen[position] = best_addition(chosen[:position] + chosen[position + 1 :])[0]
    return sorted({grid[index] for index in chosen}, key=padded_cost)


def _grid(points: Points, wide: Box, steps: Sequence[int | None]) -> list[Sizes]:
    """The most frequent sizes of the axes that cannot be padded, each with many of the others."""
    kinds: defaultdict[Sizes, float] = defaultdict(float)
    for sizes, weight in points.items():
        kinds[tuple(0 if step else size for size, step in zip_equal(sizes, steps))] += weight
    frequent = sorted(kinds, key=lambda kind: -kinds[kind])[:_GRID_KINDS]
    per_axis = max(2, int((_GRID_LIMIT / len(frequent)) ** (1 / max(1, sum(map(bool, steps))))))
    choices = []
    for column, step, high in zip_equal(zip_equal(*points), steps, wide.max):
        values = sorted(set(column) if step else {0})
        if step and len(values) > 1:
            values = sorted({min(high, -(-size // step) * step) for size in values})
        choices.append(values[:: -(len(values) // (per_axis + 1) + 1)])
    return [
        tuple(map(max, kind, rest)) for kind in frequent for rest in itertools.product(*choices)
    ]
