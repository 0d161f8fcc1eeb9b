"""Dividing rows between calibration and the gate."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor

from servetune.model.answers import some_rows
from servetune.traffic.layout import shape_class
from servetune.traffic.rows import is_held_out
from servetune.tuning.original.samples import Call, Samples
from servetune.tuning.shapes.resize import tiled

Rows = tuple[Call, list[int]]

_FEWEST_CALIBRATED = 128
_FEWEST_HELD_OUT = 32


def calibration_rows(samples: Samples, limit: float = math.inf) -> Iterator[Rows]:
    """Rows that the gate never sees, drawn in turn from every class of shapes, and the rare."""
    by_class: defaultdict[tuple[str, bool], list[Rows]] = defaultdict(list)
    for call in sorted(samples.calls, key=lambda call: call.entry.digest):
        if rows := [row for row, key in enumerate(call.hashes) if not samples.holds_out(key)]:
            by_class[shape_class(call.shapes), call.entry.boost > 0].append((call, rows))
    for turn in itertools.zip_longest(*by_class.values()):
        for call, rows in filter(None, turn):
            yield call, rows
            limit -= len(rows)
        if limit <= 0:
            return


def take(call: Call, rows: list[int], fixed: bool) -> Sequence[Tensor]:
    """These rows of a call. For a model with a `fixed` batch, they are repeated to fill it."""
    if len(rows) == len(call.hashes):
        return call.inputs
    taken = some_rows(call.inputs, rows)
    return tiled(taken, call.shapes) if fixed else taken


def for_unguarded_engine(calls: Sequence[Call]) -> set[int]:
    """The rows to calibrate on where no more will come, and no guard will catch the unusual.

    More than the usual share: enough of them, one of each class of shapes, and those with each
    input's extreme values. It is all of them if too few would be left for the gate.
    """
    distinct = sorted({key for c in calls for key in c.hashes}, key=lambda k: (is_held_out(k), k))
    essential: dict[object, tuple[float, int]] = {}
    for call in calls:
        essential.setdefault(shape_class(call.shapes), (0, call.hashes[0]))
        for (index, tensor), sign in itertools.product(enumerate(call.inputs), (1, -1)):
            if tensor.is_floating_point() and tensor.ndim and tensor.numel():
                peaks = (sign * tensor).reshape(len(call.hashes), -1).amax(dim=1)
                best = float(peaks.max()), call.hashes[int(peaks.argmax())]
                essential[index, sign] = max(best, essential.get((index, sign), best))
    chosen = {key for key in distinct if not is_held_out(key)}
    chosen |= {*distinct[:_FEWEST_CALIBRATED], *(key for _, key in essential.values())}
    return chosen if len(distinct) - len(chosen) >= _FEWEST_HELD_OUT else set(distinct)
