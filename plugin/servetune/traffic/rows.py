"""The rows of a call: their identity, their padding, and which of them are held out."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

HELD_OUT_SHARE = 0.75


def is_batched(shapes: Iterable[Sequence[int]]) -> bool:
    """Whether a call's inputs and outputs, scalars aside, all have the same leading size."""
    return len({shape[0] for shape in shapes if len(shape)}) == 1


def find_mask(names: Sequence[str], arrays: Sequence[np.ndarray]) -> int | None:
    """The index of the input that marks real positions with 1 and padding with 0, if any.

    It is a matrix of zeros and ones that is called a mask, or whose every row is ones and
    then zeros.
    """
    binary = [
        index
        for index, array in enumerate(arrays)
        if array.ndim == 2 and array.size and ((array == 0) | (array == 1)).all()
    ]
    for index in binary:
        if "mask" in names[index].lower() and arrays[index].any(axis=1).all():
            return index
    for index in binary:
        array = arrays[index]
        if has_trailing_padding(array) and len(arrays) > 1 and array.dtype.kind in "biu":
            return index
    return None


def has_trailing_padding(mask: np.ndarray) -> bool:
    """Whether every row starts with a real position, and has none after its padding."""
    if mask.size and np.count_nonzero(mask) == mask.size:
        return True
    return bool(mask.size and mask[:, 0].all() and (mask[:, 1:] <= mask[:, :-1]).all())


def row_hashes(arrays: Sequence[np.ndarray], mask: int | None, batched: bool = True) -> list[int]:
    """A hash of each row without its padding, so that a repeat has the same one in any batch.

    Without a mask, trailing zeros count as padding. A call that is not batched is one row.
    """
    if not batched:
        return [_hash(arrays)]
    real = None if mask is None else arrays[mask].astype(bool)

    def bare(array: np.ndarray, row: int) -> np.ndarray:
        if array.ndim == 0:
            return array
        if real is not None and array.shape[:2] == real.shape:
            return np.asarray(array[row][real[row]])
        return np.trim_zeros(array[row], "b") if array.ndim == 2 else np.asarray(array[row])

    rows = next(len(array) for array in arrays if array.ndim)
    return [_hash([bare(array, row) for array in arrays]) for row in range(rows)]


def is_held_out(row_hash: int) -> bool:
    """Whether a row belongs to the gate. Calibration and precision search get the others."""
    return row_hash % 1024 < HELD_OUT_SHARE * 1024


def _hash(arrays: Sequence[np.ndarray]) -> int:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr(array.shape).encode())
        hasher.update(np.ascontiguousarray(array).data)
    return int.from_bytes(hasher.digest()[:6], "big")
