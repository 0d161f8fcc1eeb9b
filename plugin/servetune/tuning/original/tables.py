"""Which inputs index a table of embeddings, found by watching a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from servetune.model.structure import flatten_call
from servetune.tuning.original.module import Original
from servetune.versions import zip_equal


def table_sizes(original: Original, inputs: Sequence[Tensor]) -> dict[str, int]:
    """For each input that indexes lookup tables as it is, the length of the shortest."""
    names: dict[tuple[int, int], str] = {}
    sizes: dict[str, int] = {}

    class Lookups(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func is torch.ops.aten.embedding.default and (name := names.get(_place(args[1]))):
                sizes[name] = min(len(args[0]), sizes.get(name, len(args[0])))
            return func(*args, **(kwargs or {}))

    def watched(*args: Any, **kwargs: Any) -> None:
        tensors: list[Tensor] = []
        flatten_call(args, kwargs, tensors)
        names.update(zip_equal(map(_place, tensors), original.signature.names))
        with Lookups():
            original.module.forward(*args, **kwargs)

    original.through(watched, inputs)
    return sizes


def _place(tensor: Tensor) -> tuple[int, int]:
    """The same for a view of all of it, but not for one column."""
    return tensor.untyped_storage().data_ptr(), tensor.numel()
