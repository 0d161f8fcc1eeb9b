"""Splitting a batch by the lengths of its rows, so that little work goes to padding."""

from __future__ import annotations

import numpy as np


def split_rows(lengths: np.ndarray, run_cost: float) -> list[np.ndarray]:
    """The cheapest groups of rows. Each costs its padded positions, and `run_cost` more."""
    if len(lengths) * lengths.max() - lengths.sum() <= run_cost:
        return [np.arange(len(lengths))]
    order = np.argsort(lengths, kind="stable")
    widths, counts = np.unique(lengths, return_counts=True)
    ends = np.concatenate([[0], counts.cumsum()])
    least, starts = np.zeros(len(ends)), [0]
    for end, width in enumerate(widths, 1):
        costs = least[:end] + (ends[end] - ends[:end]) * width + run_cost
        starts.append(int(costs.argmin()))
        least[end] = costs[starts[end]]
    groups, end = [], len(widths)
    while end:
        groups.append(order[ends[starts[end]] : ends[end]])
        end = starts[end]
    return groups
