"""Rows laid end to end, for the layers that work on each position by itself.

Attention and all else still see the padded batch, so no mask or position changes. A call has
`room` for so many positions. The real ones come first; of the rest, those that find no room are
zero. With room for all, nothing is lost whatever the mask holds.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from servetune.data import Data
from servetune.traffic.padding import LEAST_ROOM
from servetune.traffic.rows import has_trailing_padding

_STEP = 0.84
_MOST_ROOMS = 8


class Packing(Data):
    mask: int
    fillers: dict[int, float]
    """By input, the value that it had at all the padding of the proof."""

    def way(self, inputs: Sequence[Tensor]) -> int:
        """Which of its `rooms` a call needs. All of it, unless its padding is like the proof's."""
        offered = rooms(inputs[self.mask].numel())
        if len(offered) == 1:
            return 0
        mask = inputs[self.mask].numpy(force=True)
        real = np.count_nonzero(mask)
        way = sum(room >= real for room in offered) - 1
        if not (way and has_trailing_padding(mask)):
            return 0
        for index, filler in self.fillers.items():
            # A model may find its padding by the ids. Zero is what a fixed shape is filled with.
            values = inputs[index].numpy(force=True)
            if ((values != filler) & (values != 0) & (mask == 0)).any():
                return 0
        return int(way)


@functools.lru_cache(1024)
def rooms(positions: int) -> tuple[int, ...]:
    """All positions, and then ever fewer. Each gets a CUDA graph."""
    fewer = (-(-int(positions * _STEP**step) // 64) * 64 for step in range(1, _MOST_ROOMS))
    return positions, *dict.fromkeys(room for room in fewer if LEAST_ROOM <= room < positions)


class Seats:
    """One call's way between padded and packed tensors. `slots` counts from zero to the room."""

    def __init__(self, mask: Tensor, slots: Tensor) -> None:
        self._shape, real = mask.shape, mask.flatten() != 0
        before, every = real.cumsum(0), torch.arange(real.shape[0], device=mask.device)
        places = torch.where(real, before - 1, before[-1] + every - before)
        self._sources = torch.zeros_like(places).scatter(0, places, every)[slots]
        self._seated = places < slots.shape[0]
        self._places = torch.where(self._seated, places, 0)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)[self._sources]

    def unpack(self, packed: Tensor) -> Tensor:
        rows = torch.where(self._seated[:, None], packed[self._places], 0)
        return rows.reshape(*self._shape, packed.shape[1])
