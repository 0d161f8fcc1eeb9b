"""Padding a call up to fixed shapes and cutting its outputs back, alike on every device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from servetune.backends.runner import Limits
from servetune.traffic.counts import MAX_SHAPES
from servetune.traffic.layout import Shapes
from servetune.traffic.padding import Padding
from servetune.versions import zip_equal


class Seat(NamedTuple):
    """Where a call sits: in a corner of the bucket's inputs, and in a window of each output."""

    bucket: Shapes
    windows: Sequence[tuple[slice, ...]] = ()

    def own(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Views of the call's part. An output with no window, as the saturation, stays whole."""
        cut = [tensor[window] for tensor, window in zip(outputs, self.windows)]
        return [*cut, *outputs[len(cut) :]]


def seating(padding: Padding | None) -> Callable[[Shapes], Seat | None]:
    """Finds the seat of a call that must be padded, and remembers it. Any thread may ask."""

    @functools.lru_cache(MAX_SHAPES)
    def seat(shapes: Shapes) -> Seat | None:
        if padding and (bucket := padding.bucket(shapes)) and bucket != shapes:
            return Seat(bucket, padding.windows(shapes))
        return None

    return seat


def blank(buffers: Sequence[Tensor], mask: int | None, limits: Limits | None) -> None:
    """Fill with the value nearest to zero that the guards allow. A row gets one real position."""
    for index, buffer in enumerate(buffers):
        low, high = limits[index] if limits else (0, 0)
        buffer.fill_(min(max(0, low), high))
    if mask is not None:
        buffers[mask][:, 0] = 1


def corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor[tuple(map(slice, shape))]


def padded(
    inputs: Sequence[Tensor], shapes: Shapes, mask: int | None, limits: Limits | None = None
) -> list[Tensor]:
    """New tensors of these shapes, each cut or padded."""
    buffers = [tensor.new_empty(shape) for tensor, shape in zip_equal(inputs, shapes)]
    blank(buffers, mask, limits)
    for buffer, tensor in zip_equal(buffers, inputs):
        corner(buffer, tensor.shape).copy_(corner(tensor, buffer.shape))
    return buffers
