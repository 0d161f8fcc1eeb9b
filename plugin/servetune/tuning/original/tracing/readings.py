"""Noting each time that Python learns something of a tensor while a call is traced.

The tracer records only operators, so whatever Python decides from such a reading is frozen. It
warns of some readings, and not of `range(x.shape[1])`, `torch.equal` or `x.data`.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.jit import TracerWarning
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from servetune.errors import place_among
from servetune.tuning.original.tracing.refusal import Untraceable

_C: Any = torch._C
_STAND_INS = "servetune.tuning.original.stand_ins."
_OF_CONTENT = (
    *("__bool__", "__int__", "__index__", "__float__", "__complex__"),
    *("item", "tolist", "numpy"),
)
_OF_SIZES = {"is_same_size", "nbytes", "storage_offset", "stride"}
_OF_TYPE = {
    *("__hash__", "_backward_hooks", "_base", "_is_view", "_version", "device", "dim", "dtype"),
    *("element_size", "get_device", "grad", "grad_fn", "has_names", "itemsize", "layout", "names"),
    *("ndim", "ndimension", "requires_grad", "result_type", "type"),
}
_TESTS_OF_CONTENT = {"is_nonzero", "is_set_to"}
# Such a tensor is made of Python's numbers, and any that came from a tensor has been noted.
_OF_CONSTANTS = "results are registered as constants in the trace"


class Reading(NamedTuple):
    value: Any
    """The tensor, in the traced graph."""
    found: object
    """The truth or the integer that Python got. None for anything else."""
    place: str
    unless_used: Any = None
    """The same number in the graph. If an operator takes that, nothing is frozen."""


class Readings(TorchFunctionMode):
    """Enter `noting()` inside a trace."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Reading] = []
        self._warnings: list[tuple[str, str]] = []
        self._indices: set[int] = set()
        self._busy = False

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Raises Untunable for a warning of the tracer's that no reading accounts for."""
        methods = dict.fromkeys(_OF_CONTENT, self._convert)
        methods |= dict.fromkeys(("__len__", "__iter__"), self._count)
        methods["__hash__"] = self._hash
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("always", TracerWarning)
            stack.enter_context(patch("warnings.showwarning", self._warned))
            # On the class, since a mode is off inside torch's own Python functions.
            for name, hook in methods.items():
                stack.enter_context(patch.object(Tensor, name, self._method(name, hook)))
            stack.enter_context(patch.object(Tensor, "data", self._data()))
            stack.enter_context(patch.object(Tensor, "unflatten", _unflatten))
            with self:
                yield
        for text, where in self._warnings:
            if _OF_CONSTANTS not in text:
                what = f"A trace of the module may not hold for other inputs ({text[:120]})."
                raise Untraceable(what, where)

    def _warned(self, message: object, category: type, *_: object) -> None:
        if issubclass(category, TracerWarning):
            self._warnings.append((str(message).partition(". ")[0], place()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Any other function that makes something else of tensors has read them."""
        name = getattr(func, "__name__", "")
        # Patching these two on the class would make every tensor a sequence, for good.
        if name in ("__getitem__", "__setitem__"):
            return self._index(func, *args)
        result = func(*args, **(kwargs or {}))
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        parts = result if isinstance(result, (tuple, list)) else [result]
        if self._busy or any(isinstance(part, Tensor) for part in parts):
            return result
        of_type = name in _OF_TYPE or (name.startswith("is_") and name not in _TESTS_OF_CONTENT)
        if name in _OF_SIZES or not (of_type or result is None or not parts):
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, Tensor):
                    for read in tensor.shape if name in _OF_SIZES else [tensor]:
                        self._note(read, None)
        return result

    def _method(self, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(Tensor, name)

        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if self._busy or not _C._get_tracing_state():
                return original(tensor, *args, **kwargs)
            with _C.DisableTorchFunction():
                return hook(name, tensor, lambda: original(tensor, *args, **kwargs))

        return method

    def _data(self) -> property:
        """The tracer would take `x.data` for a constant."""

        def assign(tensor: Tensor, value: Tensor) -> None:
            what = "The module assigns to a tensor's .data, which a trace would lose."
            raise Untraceable(what, place())

        return property(lambda tensor: tensor.detach(), assign)

    def _quietly(self, call: Callable[[], Any]) -> tuple[Any, bool]:
        """Its result, and whether the tracer warned of it."""
        before, self._busy = len(self._warnings), True
        try:
            return call(), len(self._warnings) > before
        finally:
            del self._warnings[before:]
            self._busy = False

    def _note(self, tensor: Any, found: object, unless_used: Any = None) -> None:
        found = found if isinstance(found, int) else None
        self.found.append(Reading(_C._get_value_trace(tensor), found, place(), unless_used))

    def _convert(self, name: str, tensor: Tensor, call: Callable[[], Any]) -> Any:
        result, _ = self._quietly(call)
        if name != "__index__":
            self._note(tensor, result)
        # Torch mutes the tracer where it only tests whether an argument is an integer.
        elif id(tensor) not in self._indices and self._quietly(tensor.__int__)[1]:
            users = [use.user for use in _C._get_value_trace(tensor).uses()]
            fresh = users and users[-1].kind() == "aten::Int" and not users[-1].hasUses()
            self._note(tensor, result, users[-1].output() if fresh else None)
        return result

    def _hash(self, name: str, tensor: Tensor, call: Callable[[], Any]) -> Any:
        """A size is looked up in a set or a dict."""
        if not tensor.ndim and tensor.dtype is torch.int64:
            self._note(tensor, None)
        return call()

    def _count(self, name: str, tensor: Tensor, call: Callable[[], Any]) -> Any:
        result, _ = self._quietly(call)
        if _C._dispatch_tls_is_dispatch_key_excluded("Tracer"):  # torch.tensor([x, y]) copies it
            self._note(tensor, None)
        elif name == "__len__":  # iterating is `unbind`, which the graph shows
            self._note(tensor.size(0), result)
        return result

    def _index(self, func: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
        """The tracer records a tensor that is an index or the end of a slice, but not a flag."""
        outer, self._indices = self._indices, set()
        for part in index if isinstance(index, tuple) else [index]:
            ends = (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)
            self._indices.update(map(id, ends))
            if isinstance(part, Tensor) and not part.ndim and part.element_size() == 1:
                bool(part)
        try:
            return func(tensor, index, *value)
        finally:
            self._indices = outer


@contextlib.contextmanager
def unannounced() -> Iterator[None]:
    """A module that asks whether it is traced or exported is told no, and takes its usual path."""
    with patch("torch._C._is_tracing", bool), patch("torch.onnx.is_in_onnx_export", bool):
        yield


def _unflatten(tensor: Tensor, dim: int, sizes: Any) -> Tensor:
    """The exporter freezes the sizes of whatever comes of torch's own, as in its attention."""
    shape, dim = tensor.shape, dim % tensor.ndim
    return tensor.reshape(*shape[:dim], *sizes, *shape[dim + 1 :])


def place() -> str:
    """The line of the module that is running."""
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if name not in (__name__, "warnings") and not name.startswith(_STAND_INS):
            frames.append((frame, frame.f_lineno))
        frame = frame.f_back
    return place_among(reversed(frames))
