"""Runs a CPU's engine on torch's tensors, sharing their memory, between the guards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from servetune.backends.padded import padded, seating
from servetune.backends.runner import CLOSED, CpuEngine, Declined, Limits, Runner, Then
from servetune.traffic.drift import NOT_FINITE, OUTSIDE_RANGE
from servetune.traffic.layout import Shapes
from servetune.traffic.padding import Padding
from servetune.versions import zip_equal

_SMALL = 128  # up to this many values, Python's own min and max beat NumPy's


class Guarded(Runner):
    """A padded call has buffers of its own, so calls run side by side."""

    def __init__(
        self, engine: CpuEngine, limits: Limits | None = None, padding: Padding | None = None
    ) -> None:
        self._engine: CpuEngine | None = engine
        self._limits, self._padding, self._seat_of = limits, padding, seating(padding)
        self.input_names, self.output_names = engine.input_names, engine.output_names

    def run(
        self, inputs: Sequence[torch.Tensor], shapes: Shapes | None = None, then: Then | None = None
    ) -> Any:
        engine = self._engine
        if engine is None:
            raise Declined(CLOSED)
        seat = None
        if self._padding and (seat := self._seat_of(shapes or tuple(t.shape for t in inputs))):
            inputs = padded(inputs, seat.bucket, self._padding.mask, self._limits)
        arrays = [tensor.numpy() for tensor in inputs]
        if self._limits is not None:
            for array, (low, high) in zip_equal(arrays, self._limits):
                if not _within(array, low, high):
                    raise Declined(OUTSIDE_RANGE)
        outputs = engine.run(arrays)
        if self._limits is not None and not all(map(_finite, outputs)):
            raise Declined(NOT_FINITE)
        tensors = [torch.from_numpy(array) for array in outputs]
        if seat:
            tensors = [t.clone(memory_format=torch.contiguous_format) for t in seat.own(tensors)]
        return then(tensors) if then else tensors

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
