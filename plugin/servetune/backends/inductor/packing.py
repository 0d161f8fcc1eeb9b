"""Rows laid end to end, so that no work goes to their padding.

Layers that work on each position by itself get the packed rows. So does attention, where each
position sees just its own row. All else sees the padded batch, with zeros at the padding.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from servetune.data import Data

_LEAST_ROOM = 256  # below so many positions, a GPU takes no less time
_STEP = 0.92
_MOST_ROOMS = 16
_TILE = 128  # of a matrix product's lines
_SHUT = -1e4  # in a mask that is added to the scores


class Packing(Data):
    mask: int
    fillers: dict[int, float]
    """By input, the value that it had at all the padding of the proof."""
    by_row: tuple[str, ...] = ()
    """The attention operators whose own mask says no more than which positions are real."""

    def way(self, inputs: Sequence[Tensor]) -> int:
        """Which of its `rooms` a call needs. Counting waits for the GPU."""
        offered = rooms(inputs[self.mask].numel())
        real = int(inputs[self.mask].cpu().count_nonzero()) if len(offered) > 1 else 0
        return sum(room >= real for room in offered) - 1


@functools.lru_cache(1024)
def rooms(positions: int) -> tuple[int, ...]:
    """For all positions, and then for ever fewer. Each gets a CUDA graph."""
    fewer = (-(-int(positions * _STEP**step) // _TILE) * _TILE for step in range(1, _MOST_ROOMS))
    return positions, *dict.fromkeys(room for room in fewer if _LEAST_ROOM <= room < positions)


class Seats:
    """One call's way between padded and packed tensors. `slots` counts from zero to the room."""

    def __init__(self, mask: Tensor, slots: Tensor) -> None:
        self.real = mask != 0
        real = self.real.flatten()
        before, every = real.cumsum(0), torch.arange(real.shape[0], device=mask.device)
        places = torch.where(real, before - 1, before[-1] + every - before)
        self._sources = torch.zeros_like(places).scatter(0, places, every)[slots]
        self._places = torch.where(real, places, 0).reshape(mask.shape)
        self._starts = torch.nn.functional.pad(before.reshape(mask.shape)[:, -1], (1, 0)).int()

    def pack(self, padded: Tensor) -> Tensor:
        length = self.real.shape[1]
        return padded[self._sources // length, self._sources % length]

    def unpack(self, packed: Tensor) -> Tensor:
        real = self.real.reshape(*self.real.shape, *[1] * (packed.ndim - 1))
        return torch.where(real, packed[self._places], 0)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Within each row. All four are packed, by position, head and feature."""
        starts, longest = self._starts, self.real.shape[1]
        results = torch.ops.aten._flash_attention_forward(
            query, key, value, starts, starts, longest, longest, 0.0, False, False, scale=scale
        )
        attended: Tensor = results[0]
        return attended


def has_only(filler: float, values: Tensor, real: Tensor) -> Tensor:
    """At the padding. A model may find that by the ids. A fixed shape is filled with zeros."""
    return (real | (values == filler) | (values == 0)).all()


def is_by_row(attention_mask: Tensor, real: Tensor) -> Tensor:
    """Whether it lets each real position see all the real ones of its row, and no other."""
    keys, queries = real[:, None, None, :], real[:, None, :, None]
    if attention_mask.dtype == torch.bool:
        agrees = attention_mask == keys
    else:
        agrees = torch.where(keys, attention_mask == 0, attention_mask <= _SHUT)
    # Compiled in one step, the whole of it would be left to one block of threads.
    return (agrees | ~queries).all(-1).all(-1).all()
