"""Whether embeddings keep their nearest neighbours, which a high cosine does not promise."""

from __future__ import annotations

import numpy as np

NEIGHBOURS = 10
FEWEST_ROWS = 24
MOST_ROWS = 1024

_MOST_WIDTH = 4096
_TIE = 1e-6
_GROWTH = 1.25  # of the pool, before it is searched again


class Pool:
    """Both embeddings of each row. They tell of the requests, so they are never stored."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []
        self._searched = 0

    def add(self, original: np.ndarray, candidate: np.ndarray) -> None:
        step, rows = -(-len(original) // _MOST_WIDTH), self._rows
        both = np.array([original[::step], candidate[::step]], dtype=np.float32)
        if len(rows) < MOST_ROWS and (not rows or both.shape == rows[0].shape):
            rows.append(both)

    def search(self) -> np.ndarray | None:
        """`lost`, if the pool has grown enough since the last time."""
        size = len(self._rows)
        due = max(FEWEST_ROWS, min(_GROWTH * self._searched, MOST_ROWS))
        if size < due or size == self._searched:
            return None
        self._searched = size
        return lost(*np.stack(self._rows, axis=1))


def lost(original: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """For each row, the share of its neighbours by cosine that the candidate replaces."""
    before, after = _cosines(original), _cosines(candidate)
    furthest = np.partition(before, -NEIGHBOURS)[:, -NEIGHBOURS, None]
    found = np.argpartition(after, -NEIGHBOURS)[:, -NEIGHBOURS:]
    return np.asarray((np.take_along_axis(before, found, axis=1) < furthest - _TIE).mean(axis=1))


def _cosines(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)
    cosines = units @ units.T
    np.fill_diagonal(cosines, -np.inf)
    return np.asarray(cosines)
