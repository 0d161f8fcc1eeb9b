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
        self._original: list[np.ndarray] = []
        self._candidate: list[np.ndarray] = []
        self._searched = 0

    def __len__(self) -> int:
        return len(self._original)

    def add(self, original: np.ndarray, candidate: np.ndarray) -> None:
        step = -(-len(original) // _MOST_WIDTH)
        original, candidate = (x[::step].astype(np.float32) for x in (original, candidate))
        if len(self) < MOST_ROWS and (not self or original.shape == self._original[0].shape):
            self._original.append(original)
            self._candidate.append(candidate)

    def search(self) -> np.ndarray | None:
        """`lost`, if the pool has grown enough since the last time."""
        if len(self) < max(FEWEST_ROWS, min(_GROWTH * self._searched, MOST_ROWS)):
            return None
        if len(self) == self._searched:
            return None
        self._searched = len(self)
        return lost(np.array(self._original), np.array(self._candidate))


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
