"""Guards on the GPU: extremes are found there, and read after the call's one synchronization."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch

from servetune.backends.runner import Declined, Limits
from servetune.traffic.drift import NOT_FINITE, OUTSIDE_RANGE
from servetune.versions import zip_equal

_SLOT = 16  # bytes for one tensor's minimum and maximum
_FINITE = (-sys.float_info.max, sys.float_info.max, NOT_FINITE)
_REDUCED_AS = {torch.bfloat16: torch.float32}  # NumPy reads the results, and has no bfloat16


class Extremes:
    """The minimum and maximum of every input and output, in one buffer with a pinned twin."""

    def __init__(self, dtypes: Sequence[torch.dtype], limits: Limits, device: torch.device) -> None:
        """`dtypes` are those of the inputs, which `limits` bound, and then of the outputs."""
        self._device = torch.zeros(len(dtypes) * _SLOT, dtype=torch.uint8, device=device)
        self._host = torch.zeros_like(self._device, device="cpu").pin_memory()
        bounds = [(low, high, OUTSIDE_RANGE) for low, high in limits]
        bounds += [_FINITE] * (len(dtypes) - len(limits))
        self._slots = []
        self._checks = []
        for index, (dtype, bound) in enumerate(zip_equal(dtypes, bounds)):
            there, here = (
                buffer[index * _SLOT : (index + 1) * _SLOT].view(_REDUCED_AS.get(dtype, dtype))[:2]
                for buffer in (self._device, self._host)
            )
            self._slots.append((there[0], there[1]))
            self._checks.append((here.numpy(), *bound))

    def measure(self, tensors: Sequence[torch.Tensor], first: int = 0) -> None:
        """Enqueue the reductions. NaN propagates through them."""
        for tensor, slot in zip(tensors, self._slots[first:]):
            if tensor.numel():
                torch.aminmax(tensor.to(slot[0].dtype), out=slot)

    def download(self) -> None:
        """Enqueue the copy to the host."""
        self._host.copy_(self._device, non_blocking=True)

    def check(self) -> None:
        """Raises Declined. The stream must have been synchronized since `download`."""
        for extremes, low, high, reason in self._checks:
            least, most = extremes.tolist()
            if not (low <= least and most <= high):
                raise Declined(reason)
