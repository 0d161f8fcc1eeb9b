"""Runs a CPU's engine on torch's tensors, sharing their memory, between the guards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from servetune.backends.runner import CLOSED, CpuEngine, Declined, Limits, Then
from servetune.traffic.drift import NOT_FINITE, OUTSIDE_RANGE
from servetune.traffic.layout import Shapes

_SMALL = 128  # up to this many values, Python's own min and max beat NumPy's


class Guarded:
    """See `Runner`."""

    def __init__(self, engine: CpuEngine, limits: Limits | None) -> None:
        self._engine: CpuEngine | None = engine
        self._limits = limits
        self.input_names, self.output_names = engine.input_names, engine.output_names

    def run(
        self, inputs: Sequence[torch.Tensor], shapes: Shapes | None = None, then: Then | None = None
    ) -> Any:
        engine = self._engine
        if engine is None:
            raise Declined(CLOSED)
        arrays = [tensor.numpy() for tensor in inputs]
        if self._limits is not None:
            for array, (low, high) in zip(arrays, self._limits, strict=True):
                if not _within(array, low, high):
                    raise Declined(OUTSIDE_RANGE)
        outputs = engine.run(arrays)
        if self._limits is not None and not all(map(_finite, outputs)):
            raise Declined(NOT_FINITE)
        tensors = [torch.from_numpy(array) for array in outputs]
        return then(tensors) if then else tensors

    def maintain(self) -> bool:
        return False

    def memory_for(self, shapes: Shapes) -> int:
        return 0

    def save_cache(self, folder: Path) -> None:
        """There is nothing to save: the model is the engine."""

    def close(self) -> None:
        self._engine = None


def _within(array: np.ndarray, low: float, high: float) -> bool:
    if array.size == 0:
        return True
    if array.size <= _SMALL and array.dtype.kind != "f":
        values = array.ravel().tolist()
        return bool(low <= min(values) and max(values) <= high)
    return bool(low <= float(array.min()) and float(array.max()) <= high)


def _finite(array: np.ndarray) -> bool:
    # The sum of squares takes one call and no temporary array. It may overflow, though.
    if array.dtype == np.float32 and math.isfinite(np.vdot(array, array)):
        return True
    return bool(np.isfinite(array).all())
