"""Dividing one set of batches between calibration and the gate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from servetune.backends.onnx.graph import Feed, TensorSpec
from servetune.traffic.layout import shape_class
from servetune.traffic.rows import find_mask, is_batched, is_held_out, row_hashes
from servetune.tuning.calibration.sets import CalibrationSet

_FEWEST_CALIBRATED = 128
_FEWEST_HELD_OUT = 32


class Split(NamedTuple):
    calibration: CalibrationSet
    seen: frozenset[int]
    """The hashes of the rows in `calibration`."""


def hash_rows(feed: Feed) -> list[int]:
    """A hash for each row of the batch, or just one if its inputs share no batch axis."""
    names = sorted(feed)
    arrays = [feed[name] for name in names]
    return row_hashes(arrays, find_mask(names, arrays), is_batched(a.shape for a in arrays))


def whole(batches: CalibrationSet) -> Split:
    """Every row calibrates."""
    return Split(batches, frozenset(row for feed in batches for row in hash_rows(feed)))


def hold_out(batches: CalibrationSet, inputs: Sequence[TensorSpec]) -> Split:
    """Keep rows back for the gate, if there are enough for both it and calibration.

    Calibration always gets a row of each class of shapes, and the rows with the extreme values
    of each input. A model with a fixed batch size gets whole batches.
    """
    hashes = [hash_rows(feed) for feed in batches]
    distinct = sorted({row for rows in hashes for row in rows}, key=lambda r: (is_held_out(r), r))
    essential = set(_essential_rows(batches, hashes))
    chosen = {row for row in distinct if not is_held_out(row)}
    chosen |= {*distinct[:_FEWEST_CALIBRATED], *essential}
    if any((spec.shape or (None,))[0] for spec in inputs):
        taken = [rows for rows in hashes if rows[0] in chosen or not essential.isdisjoint(rows)]
        chosen = {row for rows in taken for row in rows}
        kept = {at: list(range(len(r))) for at, r in enumerate(hashes) if chosen.issuperset(r)}
    else:
        found = ([index for index, row in enumerate(rows) if row in chosen] for rows in hashes)
        kept = {at: indices for at, indices in enumerate(found) if indices}
    if len(distinct) - len(chosen) < _FEWEST_HELD_OUT:
        return Split(batches, frozenset(distinct))
    positions = list(kept)

    def read(index: int) -> Feed:
        at = positions[index]
        feed = batches[at]
        if len(kept[at]) == len(hashes[at]):
            return feed
        return {name: array[kept[at]] if array.ndim else array for name, array in feed.items()}

    return Split(CalibrationSet(len(positions), read), frozenset(chosen))


def _essential_rows(batches: CalibrationSet, hashes: list[list[int]]) -> list[int]:
    by_shape: dict[str, int] = {}
    extremes: dict[tuple[str, int], tuple[float, int]] = {}
    for feed, rows in zip(batches, hashes, strict=True):
        by_shape.setdefault(shape_class(tuple(a.shape for a in feed.values())), rows[0])
        for name, array in feed.items():
            if array.dtype.kind == "f" and array.ndim and array.size:
                for sign in (1, -1):
                    peaks = (sign * array).reshape(len(rows), -1).max(axis=1)
                    best = (float(peaks.max()), rows[int(np.argmax(peaks))])
                    extremes[name, sign] = max(best, extremes.get((name, sign), best))
    return [*by_shape.values(), *(row for _, row in extremes.values())]
