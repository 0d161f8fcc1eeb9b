"""Being told of writes to modules, configs and `.data`, for which torch has no hooks.

Methods are wrapped on their classes, once in a process, so a watched object keeps its type and
gains no attribute. For any other object a wrapper costs one look-up.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import _named_member_accessor

from servetune.versions import storage_users, uncompiled

MISSING = object()
"""The value of an attribute that does not exist."""

_DATA: Any = vars(torch._C.TensorBase)["data"]
_storage_address = vars(torch._C)["_storage_address"]
# What changes a layer's members or hooks without setting an attribute. Each takes the layer first.
_REARRANGING = {
    nn.Module: (
        "add_module",
        "register_buffer",
        "register_parameter",
        "register_forward_hook",
        "register_forward_pre_hook",
    ),
    nn.Sequential: ("insert",),
    nn.ModuleList: ("insert",),
    nn.ModuleDict: ("__delitem__", "clear"),
    _named_member_accessor: ("set_tensor", "swap_tensor"),  # behind torch.func.functional_call
}


class Listener(Protocol):
    """Called on the writer's thread. It must not raise."""

    def writing(self, owner: Any, name: str, value: object) -> Callable[[], None] | None:
        """Before an attribute is set or deleted. Returns what to call afterwards."""

    def rearranging(self, owner: Any) -> Callable[[], None] | None:
        """Likewise, before a method that may change the layer's members or hooks."""


_listeners: dict[int, tuple[weakref.ref[Listener], ...]] = {}
_wrappers: set[object] = set()
_counters: dict[int, weakref.ref[Aliases]] = {}  # a WeakValueDictionary is slow to miss
alias_news = 0
"""Grows when `Aliases.versioned` has changed for any storage."""


def listen(owner: object, listener: Listener) -> bool:
    """False if the owner's class is a built-in one. The listener must keep the owner alive."""
    _install()
    try:
        for name, wrap in (("__setattr__", _setting), ("__delattr__", _deleting)):
            bases = type(owner).__mro__[:-1]
            _wrap(next((base for base in bases if name in vars(base)), type(owner)), name, wrap)
    except TypeError:
        return False
    key = id(owner)

    def leave(gone: object) -> None:
        if others := tuple(one for one in _listeners.pop(key, ()) if one is not gone):
            _listeners[key] = others

    _listeners[key] = (*_listeners.get(key, ()), weakref.ref(listener, leave))
    return True


def _wrap(home: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original = vars(home).get(name)
    if original not in _wrappers:
        wrapper = uncompiled(wrap(original or _inherited(home, name)))
        setattr(home, name, wraps(getattr(home, name))(wrapper))
        _wrappers.add(wrapper)


def _inherited(home: type, name: str) -> Callable[..., Any]:
    return lambda owner, *args: getattr(super(home, owner), name)(*args)


def _is_heard(owner: object) -> bool:
    """Apart, since cloudpickle copies a script's class with all the globals of its wrappers."""
    return id(owner) in _listeners


def _announced(change: Callable[[], Any], event: str, owner: object, *details: object) -> Any:
    listeners = filter(None, (one() for one in _listeners.get(id(owner), ())))
    afterwards = [done for one in listeners if (done := getattr(one, event)(owner, *details))]
    try:
        return change()
    finally:
        for done in afterwards:
            done()


def _setting(original: Any) -> Any:
    def wrapper(self: object, name: str, value: object) -> None:
        if is_dynamo_compiling() or not _is_heard(self):
            return original(self, name, value)
        if self.__dict__.get(name, original) is value:  # as in every eval() but the first
            return original(self, name, value)
        return _announced(partial(original, self, name, value), "writing", self, name, value)

    return wrapper


def _deleting(original: Any) -> Any:
    setting = _setting(lambda owner, name, _: original(owner, name))
    return lambda self, name: setting(self, name, MISSING)


def _rearranging(original: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not args or not _is_heard(args[0]):
            return original(*args, **kwargs)
        return _announced(partial(original, *args, **kwargs), "rearranging", args[0])

    return wrapper


class Aliases:
    """Counts the writes to one storage through `.data`.

    Torch gives each `.data` a version counter of its own, which nobody else can read. Here all
    those of a storage share one, so reading is free and a write shows, whenever it comes.
    """

    def __init__(self, tensor: Tensor) -> None:
        with torch.inference_mode(False):
            self._anchor = tensor.new_empty(0)
        self._assigned: list[Tensor] = []
        self._assignments = 0
        self._lent = False

    @staticmethod
    def of(tensor: Tensor) -> Aliases | None:
        """None for a tensor that is not plain memory. They count while the result is held."""
        _install()
        key = _storage(tensor)
        return None if key is None else Aliases(tensor)._unless_known(key)

    def _unless_known(self, key: int) -> Aliases:
        if (known := _counters.get(key)) and (aliases := known()):
            return aliases
        _counters[key] = weakref.ref(self, lambda _: _counters.pop(key, None))
        return self

    def stamp(self) -> tuple[int, ...]:
        """Differs after any write."""
        return self._assignments, self._anchor._version, *(t._version for t in self._assigned)

    def versioned(self) -> list[Tensor]:
        """The tensors whose versions can move the stamp with no `alias_news`."""
        return [self._anchor, *self._assigned] if self._lent else self._assigned

    def retire(self, tensor: Tensor) -> None:
        """Spare the callers of `versioned` a counter that no alias is left to move."""
        if self._lent:
            self._lent = False  # first, so that an alias that is made meanwhile sets it again
            held = tensor.detach()
            if storage_users(_storage_address(held)) > 2:
                self._lent = True

    def lend(self, data: Tensor) -> Tensor:
        global alias_news
        if data.is_inference():  # it would count nothing
            with torch.inference_mode(False):
                place = data.storage_offset(), data.shape, data.stride()
                data = data.new_empty(0).set_(data.untyped_storage(), *place)
        alias = self._anchor.detach()
        if not torch._has_compatible_shallow_copy_type(alias, data):
            return data
        _DATA.__set__(alias, data)  # which keeps the alias's counter
        if not self._lent:
            self._lent = True
            alias_news += 1
        return alias

    def assigned(self, value: Tensor) -> None:
        """The tensor has moved to the storage of `value`, through which it can now be written."""
        global alias_news
        key = _storage(value)
        if key is not None:
            self._unless_known(key)
        self._assigned = [] if key is None or value.is_inference() else [value.detach()]
        self._assignments += 1
        alias_news += 1


def is_dense(tensor: Any) -> bool:
    """Whether its values are just the bytes of a storage."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and torch._C._has_storage(tensor)
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def _storage(tensor: Tensor) -> int | None:
    return _storage_address(tensor) if is_dense(tensor) else None


def _watched(tensor: Tensor) -> Aliases | None:
    if type(tensor) not in (Tensor, nn.Parameter) or not torch._C._has_storage(tensor):
        return None
    found = _counters.get(_storage_address(tensor))
    if found is None or not is_dense(tensor):
        return None
    # A tracer must see the operations of the user's code, and no others.
    traced = torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()
    return None if traced or torch._C._are_functorch_transforms_active() else found()


def _get_data(tensor: Tensor) -> Tensor:
    data = _DATA.__get__(tensor)
    aliases = None if is_dynamo_compiling() else _watched(tensor)
    return data if aliases is None else aliases.lend(data)


def _set_data(tensor: Tensor, value: Tensor) -> None:
    # `.to()` assigns each parameter to itself if it has nothing to do.
    aliases = None if is_dynamo_compiling() or value is tensor else _watched(tensor)
    same = aliases and is_dense(value) and _place(value) == _place(tensor)
    _DATA.__set__(tensor, value)
    if aliases and not same:
        aliases.assigned(value)


def _place(tensor: Tensor) -> object:
    return _storage(tensor), tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


class _Data(property):
    """Overrides of `__torch_function__` ask the descriptor for its name."""

    __name__ = "data"
    __objclass__ = torch._C.TensorBase


@cache
def _install() -> None:
    Tensor.data = _Data(uncompiled(_get_data), uncompiled(_set_data), _DATA.__delete__)  # type: ignore[assignment]
    for home, names in _REARRANGING.items():
        for name in names:
            _wrap(home, name, _rearranging)
