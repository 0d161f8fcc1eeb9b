"""Cutting trailing padding from a call or its parts, where it is of the kind that was proved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from servetune.store.manifests import Cut
from servetune.traffic.layout import Layout
from servetune.traffic.rows import has_trailing_padding
from servetune.traffic.splitting import split_rows
from servetune.versions import zip_equal


class Split(NamedTuple):
    parts: list[list[Tensor]]
    """Calls of rows of similar lengths, not yet cut."""
    places: Tensor
    """Where each row is, with the parts end to end."""


class Cutter:
    """Applies a `Cut` to tensors on the CPU. `fillers` are those of a `Route`."""

    def __init__(self, cut: Cut, layout: Layout, fillers: Sequence[float | None] = ()) -> None:
        self._cut = cut
        self._dims = [
            (index, dim)
            for index, dims in enumerate(layout.inputs.values())
            for dim, axis in enumerate(dims)
            if axis == cut.axis
        ]
        self._fillers = [
            (index, (*[slice(None)] * dim,), fillers[index])
            for index, dim in self._dims
            if fillers and fillers[index] is not None and index != cut.mask
        ]

    def cut(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], int]:
        """The inputs without their common padding, and the length that they had."""
        mask = inputs[self._cut.mask].numpy()
        length = mask.shape[1]
        if not has_trailing_padding(mask):
            return inputs, length
        used = int(np.count_nonzero(mask[0] if len(mask) == 1 else mask.any(axis=0)))
        keep = max(used, self._cut.shortest)
        if keep >= length:
            return inputs, length
        for index, leading, filler in self._fillers:
            # A model may find its padding by the ids, whatever the mask says.
            if (inputs[index].numpy()[(*leading, slice(keep, None))] != filler).any():
                return inputs, length
        inputs = list(inputs)
        for index, dim in self._dims:
            inputs[index] = inputs[index].narrow(dim, 0, keep)
        return inputs, length

    def split(self, inputs: Sequence[Tensor], run_cost: int) -> Split | None:
        """None if the call is best run whole."""
        mask = inputs[self._cut.mask].numpy()
        if len(mask) < 2 or not has_trailing_padding(mask):
            return None
        lengths = np.maximum(np.count_nonzero(mask, axis=1), self._cut.shortest)
        groups = [*map(torch.from_numpy, split_rows(lengths, run_cost))]
        if len(groups) < 2:
            return None
        parts = [[tensor[rows] if tensor.ndim else tensor for tensor in inputs] for rows in groups]
        return Split(parts, torch.cat(groups).argsort())

    def join(self, split: Split, outputs: Sequence[list[Tensor]], length: int) -> list[Tensor]:
        """The whole call's outputs, from those of its cut parts."""
        filled = (self.fill(part, length) for part in outputs)
        return [torch.cat(pieces)[split.places] for pieces in zip_equal(*filled)]

    def removed(self, inputs: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        """What `cut` takes away, each piece with the index of its input."""
        short, length = self.cut(inputs)
        keep = short[self._cut.mask].shape[1]
        return [(i, inputs[i].narrow(dim, keep, length - keep)) for i, dim in self._dims]

    def fill(self, outputs: list[Tensor], length: int) -> list[Tensor]:
        for index, dims in enumerate(self._cut.outputs):
            if self._cut.axis in dims and outputs[index].shape[dims.index(self._cut.axis)] < length:
                short = outputs[index]
                shape = [
                    length if d == self._cut.axis else s for d, s in zip_equal(dims, short.shape)
                ]
                outputs[index] = short.new_zeros(shape)
                outputs[index][tuple(map(slice, short.shape))] = short
        return outputs
