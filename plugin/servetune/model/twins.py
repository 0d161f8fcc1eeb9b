"""Calling a module with some of its descendants replaced, and the module itself untouched."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from servetune.model.attributes import MEMBERS


class Twin:
    """A shallow copy with the attributes of this instant, so each call needs a new one.

    It shares every weight, and every layer that is not on the way to one of the `paths`. A call
    of one of those goes to `around(path, forward, *args, **kwargs)`.
    """

    def __init__(self, module: nn.Module, paths: Collection[str], around: Callable[..., Any]):
        self._paths, self._around = paths, around
        self._fields: list[dict[str, Any]] = []
        root = self._copy(module, "")
        vars(root).pop("forward", None)  # a worker's interceptor
        self.forward = root.forward
        self._first = self._values()

    def _copy(self, layer: nn.Module, path: str) -> nn.Module:
        copy = object.__new__(type(layer))
        fields, inside = vars(copy), f"{path}." if path else ""
        fields.update(vars(layer))
        fields.pop("_compiled_call_impl", None)  # it would call the layer itself
        if getattr(fields.get("forward"), "patched", ...) is None:  # so would an interceptor
            del fields["forward"]
        self._fields.append(fields)
        if not isinstance(layer, torch.jit.ScriptModule):
            fields.update({name: fields[name].copy() for name in MEMBERS})
            self._fields += [fields[name] for name in MEMBERS]
        below = (p.removeprefix(inside) for p in self._paths if p.startswith(inside))
        for name in {rest.partition(".")[0] for rest in below}:
            fields["_modules"][name] = self._copy(fields["_modules"][name], inside + name)
        if path in self._paths:
            fields["forward"] = partial(self._around, path, copy.forward)
        return copy

    def _values(self) -> list[object]:
        return [value for fields in self._fields for value in fields.values()]

    def is_untouched(self) -> bool:
        """False once an attribute has been set on a copy, which the module will never know."""
        return [*map(id, self._values())] == [*map(id, self._first)]


def autocast_of(kind: str) -> torch.dtype | None:
    """The type in which this thread now computes on such a device, if autocast is on."""
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
