"""Finding the batches that would ruin a scale: those with NaN, infinity or absurd values."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable

import numpy as np

from servetune.backends.onnx.graph import Feed

_ABSURD = 1e20
_OUTLIER = 1e4  # Times the median batch's largest value.


def sound_batches(feeds: Iterable[Feed]) -> list[int]:
    """The positions of the batches that are fit to calibrate with."""
    peaks = [{name: _peak(array) for name, array in feed.items()} for feed in feeds]
    limits = {}
    for name in {name for batch in peaks for name in batch}:
        usual = [batch[name] for batch in peaks if 0 < batch.get(name, 0) < _ABSURD]
        limits[name] = min(_ABSURD, _OUTLIER * statistics.median(usual or [math.inf]))
    return [
        index
        for index, batch in enumerate(peaks)
        if all(peak <= limits[name] for name, peak in batch.items())
    ]


def _peak(array: np.ndarray) -> float:
    """The largest magnitude, or NaN; 0 for integers and for an additive attention mask."""
    if array.dtype.kind in "biu" or not array.size:
        return 0.0
    low, high = float(array.min()), float(array.max())
    if high == 0 and low <= -1e4 and ((array == 0) | (array == low)).all():
        return 0.0
    return max(-low, high)
