"""The operators that a copy runs otherwise than its module's code asks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_CLAMPS = frozenset({torch.clamp, torch.clip, Tensor.clamp, Tensor.clip})
_NEAR_OVERFLOW = 2**15


class MendedOperators(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        result = func(*args, **kwargs)
        if func in _CLAMPS and args and _hides_overflow(*args, **kwargs):
            return torch.where(args[0].isinf(), args[0], result)
        return result


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    """In a capture, transformers makes a mask that is the same for all keys where it has none.

    No fused kernel takes that, and all that it can do is to blank a query's row.
    """
    attend, mask = nn.functional.scaled_dot_product_attention, kwargs.get("attn_mask")
    if mask is None or mask.dtype != torch.bool or mask.stride(-1):
        return attend(*args, **kwargs)
    kwargs["attn_mask"] = None
    return attend(*args, **kwargs).mul_(mask[..., :1])


def _hides_overflow(values: Tensor, min: object = None, max: Any = None, **_: object) -> bool:
    """In FP16, T5 and BART clamp infinity to a wrong number, which no guard would see."""
    if values.dtype != torch.float16 or max is None:
        return False
    return isinstance(max, Tensor) or max >= _NEAR_OVERFLOW
