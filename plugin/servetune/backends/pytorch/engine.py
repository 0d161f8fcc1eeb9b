"""The copy of a module in another precision, as an engine."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from servetune.backends.cuda.function import BoundFunction, FunctionEngine
from servetune.backends.interface import Callee
from servetune.backends.pytorch.operators import MendedOperators
from servetune.data import Data
from servetune.errors import ServeTuneError
from servetune.traffic.layout import Shapes

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class Description(Data):
    """The whole engine file. The weights are the worker's own."""

    precision: str
    profiles: tuple[dict[str, Any], ...]
    """They tell one build's file from another's, which a ban goes by."""


class PrivateCopy(FunctionEngine):
    def __init__(self, description: Description, device: torch.device, callee: Callee) -> None:
        super().__init__()
        self.device, self._call, self._dtype = device, callee.call, _DTYPES[description.precision]
        self.input_names, self.output_names = callee.input_names, callee.output_names
        self.dtypes = callee.dtypes
        self._module = callee.read(functools.partial(_copy, dtype=self._dtype))
        self._autocast = callee.autocast
        # Under any mode, torch's own attention would leave its usual path.
        own = any(isinstance(layer, nn.MultiheadAttention) for layer in self._module.modules())
        self._mended: Any = contextlib.nullcontext if own else MendedOperators
        self._has_run = False
        self._fixed: Collection[Shapes] = ()

    def prepare(self, fixed: Collection[Shapes]) -> None:
        self._fixed = set(fixed)

    def takes(self, shapes: Shapes) -> bool:
        return shapes in self._fixed

    def bind(self, inputs: Sequence[Tensor], stream: torch.cuda.Stream) -> BoundFunction:
        """A cache that grew here would not be the one that was gated, or that a graph reads."""
        before = _state(self._module)
        bound = super().bind(inputs, stream)
        if _state(self._module).keys() != before.keys():
            raise ServeTuneError(
                "the module grows a cache at larger sizes. Fill it in initialize, with one call "
                "of the largest size, or leave pytorch out of servetune.backends."
            )
        return bound

    def _compute(self, inputs: Sequence[Tensor], way: int) -> Sequence[Tensor]:
        inputs = [_lowered(tensor, self._dtype) for tensor in inputs]
        if not self._has_run:
            self._mend(inputs)
            self._has_run = True
        return self._forward(inputs)

    def _forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        on = self._autocast is not None
        autocast = torch.autocast(self.device.type, self._autocast, on, cache_enabled=False)
        # TorchScript would compile during a capture.
        with autocast, torch.jit.optimized_execution(False), self._mended():
            return self._call(self._module, inputs)

    def _mend(self, inputs: Sequence[Tensor]) -> None:
        """Float32 may reach a layer of 16 bits: from a buffer, or else from the module's code."""
        if self._dtype != torch.float32 and not self._runs(inputs):
            for buffer in self._module.buffers():
                buffer.data = _lowered(buffer, self._dtype)
            if not self._runs(inputs):
                self._autocast = self._dtype

    def _runs(self, inputs: Sequence[Tensor]) -> bool:
        try:
            self._forward(inputs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError):
            return False
        return True

    def _forget(self) -> None:
        del self._module


def _copy(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A layer with no parameters keeps its buffers as they are: rotary angles need 32 bits."""
    memo: dict[int, Any] = {}
    wide = set(map(id, _overflowing(module))) if dtype == torch.float16 else set()
    for tensor, is_weight in _tensors(module):
        lowers = is_weight and tensor.dtype == torch.float32 and id(tensor) not in wide
        own = tensor.detach().to(dtype if lowers else tensor.dtype, copy=True)
        memo[id(tensor)] = nn.Parameter(own, False) if isinstance(tensor, nn.Parameter) else own
    twin = copy.deepcopy(module, memo)
    for layer in twin.modules():
        if isinstance(vars(layer).get("forward"), types.FunctionType):
            raise ServeTuneError("a function has replaced a forward, and would call the original.")
        if isinstance(layer, torch.jit.ScriptModule):  # it copies its own weights
            layer.to(dtype)
        elif isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
    return twin


def _overflowing(module: nn.Module) -> Iterator[Tensor]:
    """The weights that transformers' classes ask to keep in 32 bits, as T5 does for `wo`."""
    for layer in module.modules():
        if names := set(getattr(layer, "_keep_in_fp32_modules", None) or ()):
            named = layer.named_parameters()
            yield from (weight for path, weight in named if names & set(path.split(".")))


def _tensors(module: nn.Module) -> Iterator[tuple[Tensor, bool]]:
    """Each, and whether its layer has parameters."""
    for layer in module.modules():
        parameters = list(layer.parameters(recurse=False))
        for value in (*parameters, *layer.buffers(recurse=False), *vars(layer).values()):
            if isinstance(value, Tensor):
                yield value, bool(parameters)


def _state(module: nn.Module) -> dict[object, Tensor]:
    """Every tensor that its layers hold, but for a weight that a hook computes for each call."""
    layers = (layer for layer in module.modules() if not layer._forward_pre_hooks)
    values = tree_leaves([dict(vars(layer)) for layer in layers])
    return {(id(value), value.shape): value for value in values if isinstance(value, Tensor)}


def _lowered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype == torch.float32 else tensor
