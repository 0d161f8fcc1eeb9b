"""Where to clip a tensor, from a histogram of fixed size."""

from __future__ import annotations

import numpy as np

_BINS = 2048
_LEVELS = 128  # The magnitudes that INT8 has.


class Histogram:
    """Counts of magnitudes from 0 to `peak`, which is known beforehand."""

    def __init__(self, peak: float) -> None:
        self._width = peak / _BINS
        self._counts = np.zeros(_BINS, np.int64)
        self._zeros = 0

    def add(self, magnitudes: np.ndarray) -> None:
        """Count these. NaN counts as the peak."""
        bins = np.fmin(magnitudes.ravel() / self._width, _BINS - 1).astype(np.intp)
        self._counts += np.bincount(bins, minlength=_BINS)
        self._zeros += magnitudes.size - int(np.count_nonzero(magnitudes))

    def percentile(self, percentile: float) -> float:
        """The first edge with at least this percentage of the values below it."""
        below = np.cumsum(self._counts)
        return float(np.searchsorted(below, below[-1] * (percentile / 100)) + 1) * self._width

    def entropy(self) -> float:
        """The edge at which clipping and rounding lose the least information."""
        counts = self._counts.astype(np.float64)
        counts[0] -= self._zeros  # Zero is exact at any scale, and a Relu makes a spike of it.
        # Spiky distributions otherwise draw the edge far into the bulk of the values.
        first = max(_LEVELS, int(np.searchsorted(np.cumsum(counts), 0.999 * counts.sum())) + 1)
        edges = range(_BINS, first - 1, -8)
        return min(edges, key=lambda edge: _divergence(counts, edge)) * self._width


def _divergence(counts: np.ndarray, edge: int) -> float:
    """Kullback-Leibler divergence between the clipped histogram and its image in INT8."""
    kept = counts[:edge]
    clipped = kept.copy()
    clipped[-1] += counts[edge:].sum()
    filled = clipped > 0
    level = np.arange(edge) * _LEVELS // edge
    spread = np.bincount(level, kept) / np.maximum(np.bincount(level, filled), 1)
    p, q = clipped[filled], np.maximum(spread[level][filled], 1e-3)
    p, q = p / p.sum(), q / q.sum()
    return float(np.sum(p * np.log(p / q)))
