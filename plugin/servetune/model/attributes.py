"""The attributes of one layer or config, and the values that an engine takes them to have."""

from __future__ import annotations

import contextlib
import inspect
import zlib
from collections.abc import Iterator
from types import MethodType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from servetune.model.identity import computed, is_plain
from servetune.model.notices import MISSING

CONFIGS = ("config", "cfg")

_MODAL = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase, nn.MultiheadAttention)
MEMBERS = ("_modules", "_parameters", "_buffers")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {
    "__overloads__",  # torch.jit.script
    "_compiled_call_impl",
    "_is_torch_compile",
    "_flat_weights",  # an RNN's list of its parameters
    "_flat_weight_refs",
    "_is_hf_initialized",
    "_output_capturing_hooks_installed",
}
_T = TypeVar("_T")
_MOST_ITEMS, _MOST_BYTES = 4096, 2**22
_BY_VALUE = (bool, int, float, complex, str, bytes, set, frozenset, MethodType, np.generic)


class Attributes:
    """Switches and tensors are compared from the start, anything else once it is written."""

    def __init__(self, path: str, owner: Any, ignored: tuple[str, ...] = ()) -> None:
        self.path, self.owner = path, owner
        self._scripted = isinstance(owner, torch.jit.ScriptModule)
        self._layer = isinstance(owner, nn.Module) and not self._scripted
        from_torch = type(owner).__module__.startswith("torch.")
        self.modal = is_modal(owner)
        self.ignored = _BOOKKEEPING | {*ignored, *computed(owner)}
        if self._may_be_evaled_late():
            self.ignored |= {"training"}

        found = {k: v for k, v in self._items() if k not in self.ignored}
        parameters = {k: v for k, v in found.items() if isinstance(v, nn.Parameter)}
        self.tensors = {
            k: v for k, v in found.items() if isinstance(v, Tensor) and k not in parameters
        }
        """Those for which an equal one may stand. Gradients must reach the very parameters."""
        self._entries = [(k, v, *entry) for k, v in found.items() for entry in _held_in(v, Tensor)]
        self.held = [*parameters.values(), *(entry[-1] for entry in self._entries)]
        """Its other tensors, with those in its lists and dicts."""
        unregistered = [layer for v in found.values() for _, layer in _held_in(v, nn.Module)]
        self.held += [t for layer in unregistered for t in layer.parameters()]
        self.expected = {k: copied(v) for k, v in found.items() if _is_switch(k, v)} | parameters
        own_code = isinstance(owner, nn.Module) and not (path and from_torch)
        self.state = {
            name
            for name, value in self.expected.items()
            if own_code or (is_plain(value) and not name.startswith("_"))
        }
        """What even the module's own code may not change."""
        if self._layer:
            self.state |= {*owner._parameters, *owner._buffers, *owner._modules}
        self.containers = [
            name
            for name, value in self.expected.items()
            if type(value) in (list, set, dict) and name in vars(owner) and name in self.state
        ]
        """What can change with no write to the owner."""
        self._makeup = self._made_of()
        marks = {k: _mark(v) for k, v in found.items() if k not in self.containers}
        self._marks = {name: mark for name, mark in marks.items() if mark}
        self._edited: str | None = None

    def inspect(self) -> None:
        """Look inside arrays and large containers. One that has grown is taken for a cache."""
        marks = ((name, before, _mark(self.read(name))) for name, before in self._marks.items())
        edited = (name for name, a, b in marks if b and a[0] == b[0] and a != b)
        self._edited = next(edited, None)

    def _may_be_evaled_late(self) -> bool:
        """Whether `initialize` left out an eval() that makes no difference to this layer."""
        if self.modal or self.read("training") is False:
            return False
        if self._scripted:
            methods = map(self.owner._c._get_method, self.owner._c._method_names())
            return not any("training" in method.code for method in methods)
        is_child = self._layer and bool(self.path)
        return is_child and (isinstance(self.owner, _MODAL) or not has_modes(type(self.owner)))

    def _items(self) -> Iterator[tuple[str, Any]]:
        if self._scripted:
            lists = torch._C._jit_debug_module_iterators(self.owner._c)  # type: ignore[attr-defined]
            yield from lists["named_attributes"]
            return
        yield from list(vars(self.owner).items())
        if self._layer:
            yield from (*self.owner._parameters.items(), *self.owner._buffers.items())

    def _made_of(self) -> object:
        """The layer's class and code, its children, and the names of its weights."""
        if not self._layer:
            return None
        kind, own = type(self.owner), vars(self.owner)
        modules, parameters, buffers = map(own.get, MEMBERS, ({}, {}, {}))
        return kind, kind.forward, [*modules.items()], {*parameters, *buffers}

    def is_rearranged(self) -> bool:
        return self._made_of() != self._makeup

    def read(self, name: str) -> object:
        own = vars(self.owner)
        if not self._scripted:
            for place in (own, own.get("_parameters", ()), own.get("_buffers", ())):
                if name in place:
                    return place[name]
        with contextlib.suppress(Exception):  # a property is the user's code, and may raise
            if not self._layer:
                return getattr(self.owner, name)
            # Not by its `__getattr__`, which may load the attribute that is being set.
            members = own["_modules"]
            return members[name] if name in members else object.__getattribute__(self.owner, name)
        return MISSING

    def steered(self) -> str | None:
        """The name of an attribute that has not the expected value."""
        own = {} if self._scripted else vars(self.owner)
        for name, expected in list(self.expected.items()):
            if own.get(name, self) is not expected and not same(self.read(name), expected):
                return name
        for name, holder, key, tensor in self._entries:
            with contextlib.suppress(LookupError):  # a cache may drop it
                if holder[key] is not tensor and own.get(name) is holder:
                    return name
        return self._edited

    def expect(self, name: str, value: object) -> None:
        """From now on, compare this one too."""
        is_member = self._layer and any(name in vars(self.owner)[kind] for kind in MEMBERS)
        if not is_member and name not in self.tensors:
            self.expected.setdefault(name, copied(value))

    def release(self, name: str) -> None:
        self.expected.pop(name, None)
        self.tensors.pop(name, None)


def same(a: Any, b: Any, depth: int = 4) -> bool:
    """By value for plain data, and by identity for all else."""
    if a is b:
        return True
    if type(a) is not type(b) or not depth:
        return type(a) in (int, float) and type(b) in (int, float) and a == b
    if isinstance(a, dict):
        return same([*a.items()], [*b.items()], depth)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(same(x, y, depth - 1) for x, y in zip(a, b))
    return isinstance(a, (*_BY_VALUE, torch.device)) and a == b


def _is_switch(name: str, value: Any) -> bool:
    """A value that a handler may set to steer the module, such as the name of an adapter."""
    if type(value) in (list, set, dict):
        items = [*value.values()] if isinstance(value, dict) else [*value]
        plain = all(type(item) is str or is_plain(item) for item in items)
        return (plain and len(items) <= 8) or (name in CONFIGS and not _held_in(value, Tensor))
    return value is None or type(value) is str or is_plain(value)


def _held_in(value: object, kind: type[_T]) -> list[tuple[object, _T]]:
    """The items of that kind, with their keys, if the value is a plain container."""
    if not isinstance(value, (dict, list, tuple)):
        return []
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    return [(key, item) for key, item in items if isinstance(item, kind)]


def _mark(value: object) -> tuple[int, int] | None:
    """The size and a checksum of an array, or of plain values in lists and dicts."""
    if isinstance(value, np.ndarray):
        small = value.nbytes <= _MOST_BYTES and not value.dtype.hasobject
        return (value.size, zlib.crc32(value.tobytes())) if small else None
    if type(value) not in (list, dict):
        return None
    items: list[Any] = [value]
    for item in items:
        if type(item) in (list, tuple, dict):
            if len(items) + len(item) > _MOST_ITEMS:
                return None
            items += list(item.values() if type(item) is dict else item)
    plain = [item for item in items if isinstance(item, (bool, int, float, str))]
    return (len(items), zlib.crc32(repr(plain).encode())) if plain else None


def copied(value: Any) -> Any:
    return value.copy() if type(value) in (list, set, dict) else value


def has_modes(kind: type) -> bool:
    """Whether the code of a layer's class mentions `training`."""
    bases = [base for base in kind.__mro__ if base is not nn.Module]
    members = (getattr(m, "fget", m) for base in bases for m in vars(base).values())
    codes = [inspect.unwrap(m).__code__ for m in members if inspect.isfunction(m)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return any("training" in (*code.co_names, *code.co_consts) for code in codes)


def _rate(layer: nn.Module) -> object:
    return getattr(layer, "p", getattr(layer, "dropout", 1))


def is_modal(layer: object) -> bool:
    """Whether it is one of torch's layers that answer otherwise in training."""
    return isinstance(layer, _MODAL) and _rate(layer) != 0
