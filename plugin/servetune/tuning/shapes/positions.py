"""Inputs whose values are places along an axis: offsets, lengths and indices.

Cutting or repeating a call leaves them pointing past the end, or out of order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from servetune.traffic.layout import Layout, Sizes

_SURVEYED = 256


class Positions(NamedTuple):
    """What held of one input in every recorded call."""

    input: int
    axis: int
    gap: int
    """1 if every value was less than the size of the axis, and 0 if some were equal to it."""
    top: int
    """The largest value. The guards would turn away any above it."""
    reaches: bool
    """The largest value was always the size, less the gap."""
    offsets: bool
    """It started at 0, and never fell."""
    descends: bool

    def fitted(self, tensor: Tensor, sizes: Sizes) -> Tensor:
        last, count = min(sizes[self.axis] - self.gap, self.top), tensor.numel()
        if self.offsets:
            parts = max(1, count - 1) if self.reaches else count
            end = last if self.reaches else min(sizes[self.axis], self.top + 1)
            return (torch.arange(count) * end // parts).to(tensor.dtype)
        tensor = tensor.clamp(max=last)
        if self.reaches:
            tensor.view(-1)[tensor.argmax()] = last
        return tensor.sort(descending=True).values if self.descends else tensor


def find_positions(calls: Sequence[Sequence[Tensor]], layout: Layout) -> list[Positions]:
    """Each integer input that some axis bounds, with the axis that does so most closely."""
    sized = ((call, layout.sizes([t.shape for t in call])) for call in calls[:_SURVEYED])
    fitting = [(call, sizes) for call, sizes in sized if sizes]
    found = []
    for index, first in enumerate(fitting[0][0] if fitting else ()):
        if first.dtype not in (torch.int16, torch.int32, torch.int64):
            continue
        tensors = [call[index] for call, _ in fitting]
        tops = torch.tensor([int(tensor.max()) for tensor in tensors])
        room = torch.tensor([sizes for _, sizes in fitting]) - tops[:, None]
        bounding = [axis for axis in range(room.shape[1]) if room[:, axis].min() >= 0]
        if not bounding or tops.max() <= 1:
            continue
        axis = min(bounding, key=lambda axis: int(room[:, axis].sum()))
        gap = min(1, int(room[:, axis].min()))
        steps = torch.cat([t.diff() for t in tensors]) if first.ndim == 1 else torch.empty(0)
        found.append(
            Positions(
                input=index,
                axis=axis,
                gap=gap,
                top=int(tops.max()),
                reaches=bool((room[:, axis] == gap).all()),
                offsets=bool(len(steps) and steps.min() >= 0 and not any(t[0] for t in tensors)),
                descends=bool(len(steps) and steps.max() <= 0),
            )
        )
    return found
