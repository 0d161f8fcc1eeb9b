"""Telling a pooled hidden state from scores, where no name does: by what it is computed from."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from servetune.model.structure import flatten
from servetune.tuning.original.module import Original

_NORMS = ("layer_norm", "rms_norm")
_NARROWEST = 128
_WEIGHTED = -1


class _Origins(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.widths: Any = WeakTensorKeyDictionary()
        """Of the norm that a tensor comes from, unless a weight has had a part in it since."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        found = {_WEIGHTED if isinstance(t, nn.Parameter) else self.widths.get(t) for t in given}
        found = {result.shape[-1]} if name in _NORMS else found - {None}
        for tensor in tree_leaves(args[0] if name == "__setitem__" else result) if found else ():
            if isinstance(tensor, Tensor):
                self.widths[tensor] = min(found)
        return result


def hidden_states(original: Original, inputs: Sequence[Tensor]) -> set[int]:
    """The outputs that are a wide layer norm's result, pooled or scaled with no weight."""
    found: set[int] = set()

    def forward(*args: Any, **kwargs: Any) -> None:
        outputs: list[Tensor] = []
        with _Origins() as origins:
            result = original.module.forward(*args, **kwargs)
        flatten(result, outputs)
        for index, tensor in enumerate(outputs):
            if tensor.ndim == 2 and origins.widths.get(tensor) == tensor.shape[1] >= _NARROWEST:
                found.add(index)

    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        original.through(forward, inputs)
    return found
