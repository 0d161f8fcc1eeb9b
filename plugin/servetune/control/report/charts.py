"""The geometry of the report's charts: pure functions from figures to coordinates."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from servetune.control.candidates import FIGURES
from servetune.traffic.layout import Shapes
from servetune.versions import zip_equal

WIDTH, LEFT, RIGHT = 760, 64, 620
_BINS = 80
PROFILE_ROW = 18
_LABEL_GAP = 14

Range = tuple[int, int, int]
"""A profile's min, opt and max on one axis."""


class Scale(NamedTuple):
    """Maps `low..high` onto the coordinates `start..end`."""

    low: float
    high: float
    start: float
    end: float

    def at(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 2)

    def ticks(self, whole: bool = False) -> list[tuple[float, str]]:
        """A few round values, as coordinate and text."""
        room = min(8, abs(self.end - self.start) / 25)
        rough = max((self.high - self.low) / room, 1 if whole else 0)
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.at(count * step), f"{count * step:,.10g}") for count in counts]


class Axis(NamedTuple):
    """One axis of a call's inputs, or several that move together."""

    names: list[str]
    calls: Counter[int]
    ranges: tuple[Range, ...]


def find_axes(
    names: Sequence[str], counts: Mapping[Shapes, int], profiles: Sequence[Mapping[str, Any]]
) -> list[Axis]:
    """The axes that vary in the traffic or in a profile, or else the first, the busiest first."""
    axes: dict[object, Axis] = {}
    for index, (name, shape) in enumerate(zip(names, next(iter(counts), ()))):
        for dim in range(len(shape)):
            sizes = tuple(shapes[index][dim] for shapes in counts)
            corners = [profile[name] for profile in profiles if name in profile]
            spans = ((c["min"][dim], c["opt"][dim], c["max"][dim]) for c in corners)
            ranges = tuple(dict.fromkeys(spans))
            calls: Counter[int] = Counter()
            for size, count in zip_equal(sizes, counts.values()):
                calls[size] += count
            axis = axes.setdefault((sizes, ranges), Axis([], calls, ranges))
            axis.names.append(f"{name}[{dim}]")
    varying = [a for a in axes.values() if len({*a.calls, *(n for r in a.ranges for n in r)}) > 1]
    return sorted(varying or list(axes.values())[:1], key=lambda axis: -len(axis.calls))


class Bar(NamedTuple):
    x: float
    width: float
    top: float
    sizes: str
    calls: int


class Histogram(NamedTuple):
    title: str
    x: Scale
    y: Scale
    bars: list[Bar]
    profiles: tuple[Range, ...]


def histogram(axis: Axis) -> Histogram:
    """Wide profiles are cut off, so that they do not squeeze the traffic into a corner."""
    largest = max([*axis.calls, *(opt for _, opt, _ in axis.ranges)])
    end = math.ceil(1.25 * largest) + 2
    step = math.ceil(end / _BINS)
    binned: Counter[int] = Counter()
    for size, calls in axis.calls.items():
        binned[size // step * step] += calls

    top = 14 + PROFILE_ROW * len(axis.ranges)
    x = Scale(-0.5, end + step - 0.5, LEFT, RIGHT)
    y = Scale(0, max(1, *binned.values()), top + (150 if len(binned) > 1 else 60), top)
    bars = [
        Bar(
            x=x.at(first - 0.5 + 0.05 * step),
            width=round(0.9 * (x.at(first + step - 0.5) - x.at(first - 0.5)), 2),
            top=min(y.at(calls), y.start - 1),  # A rare size stays visible.
            sizes=f"{first}" if step == 1 else f"{first} to {first + step - 1}",
            calls=calls,
        )
        for first, calls in sorted(binned.items())
    ]
    return Histogram(" = ".join(axis.names), x, y, bars, axis.ranges)


class Point(NamedTuple):
    x: float
    y: float
    label_y: float
    candidate: Mapping[str, Any]


class Scatter(NamedTuple):
    figure: str
    better: str
    x: Scale
    y: Scale
    points: list[Point]


def scatter(candidates: Sequence[Mapping[str, Any]]) -> Scatter | None:
    """Speed against the gate's main figure. Candidates that never raced stand at the left."""

    def finite(value: float | None) -> bool:
        return value is not None and math.isfinite(value)

    names = [name for c in candidates for name, value in c["figures"].items() if finite(value)]
    choices = ((n, FIGURES[f][0]) for f in FIGURES for n in names if n.rpartition(".")[2] == f)
    figure, better = next(choices, ("", ""))
    shown = [c for c in candidates if finite(c["figures"].get(figure))]
    if not shown:
        return None

    ideal = 1.0 if better == "higher" else 0.0
    values = [ideal, *(c["figures"][figure] for c in shown)]
    margin = max(0.08 * (max(values) - min(values)), 1e-4)
    height = max(200, _LABEL_GAP * len(shown))
    y = Scale(min(values) - margin, max(values) + margin, 20 + height, 20)
    fastest = max([1.0, *(c["speedup"] for c in shown if finite(c["speedup"]))])
    x = Scale(0, 1.1 * fastest, LEFT + 90, RIGHT)

    # The labels stand in a column at the right, in the order of their points, and never overlap.
    shown.sort(key=lambda c: y.at(c["figures"][figure]))
    points, floor = [], 0.0
    for place, candidate in enumerate(shown):
        level = y.at(candidate["figures"][figure])
        floor = min(max(level, floor + _LABEL_GAP), y.start - _LABEL_GAP * (len(shown) - place - 1))
        across = x.at(candidate["speedup"]) if finite(candidate["speedup"]) else LEFT + 36
        points.append(Point(across, level, floor, candidate))
    return Scatter(figure, better, x, y, points)
