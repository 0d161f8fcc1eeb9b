"""Noticing that a module is no longer the one that an engine was built from."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as registry
from torch.utils.hooks import RemovableHandle

from servetune.model.discovery import unwrapped, weights
from servetune.model.identity import is_plain, plain_attributes

CHANGED = "the module's weights or state changed after initialize"
HOOKED = "the module has hooks, which an engine would not run"
TRAINING = "the module is in training mode; call eval() in initialize"
STEERED = "the module's attribute {} differs from its value after initialize"

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODAL = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase, nn.MultiheadAttention)
# Torch's own attributes, and the mark that transformers leaves on every layer that it has loaded.
_BOOKKEEPING = frozenset({*vars(nn.Module()), "_is_hf_initialized"})
_version = attrgetter("_version")
_training = itemgetter("training")
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


def _registered(module: nn.Module, name: str, value: Any) -> None:
    for watch in list(_watches):
        if id(module) in watch.parts:
            watch.lasting = CHANGED


registry.register_module_buffer_registration_hook(_registered)
registry.register_module_module_registration_hook(_registered)
registry.register_module_parameter_registration_hook(_registered)


class Watch:
    """Compares a module with how it was when the watch began.

    `check` is cheap enough for every call. It cannot see a write through `.data`, to a config
    or to an attribute of one of torch's own layers; `inspect`, which runs in the background, does.
    """

    def __init__(self, module: nn.Module) -> None:
        self._outer = module
        inner = self._module = unwrapped(module)
        self.parts = {id(part): part for part in inner.modules()}
        self.lasting: str | None = None
        self._versioned = [tensor for tensor in weights(inner) if not tensor.is_inference()]
        self._versions = sum(map(_version, self._versioned))
        self._modal = [vars(part) for part in self.parts.values() if _has_modes(part)]
        switches: list[tuple[Any, ...]] = [
            (f"{path}.{name}".lstrip("."), vars(part), name, copy.copy(value))
            for path, part in inner.named_modules()
            if not path or not type(part).__module__.startswith("torch.")
            for name, value in vars(part).items()
            if _is_switch(value) and (name not in _BOOKKEEPING or (name == "training" and not path))
        ]
        self._paths, self._owners, self._names, self._values = (
            [switch[column] for switch in switches] for column in range(4)
        )
        self._hooks_as_of = -1
        self.attributes = plain_attributes(inner)
        self._traces = self._trace()
        _watches.add(self)

    def check(self) -> str | None:
        """Why no engine may answer for the module right now."""
        if self.lasting:
            return self.lasting
        if sum(map(_version, self._versioned)) != self._versions:
            self.lasting = CHANGED
            return CHANGED
        if any(map(_training, self._modal)):
            return TRAINING
        if (latest := RemovableHandle.next_id) != self._hooks_as_of:
            if self._hooked():
                return HOOKED
            self._hooks_as_of = latest
        try:
            same = [*map(dict.get, self._owners, self._names)] == self._values
        except (RuntimeError, ValueError):  # one has become an array
            same = False
        if not same:
            return STEERED.format(next(self._steered(), ""))
        return None

    def _steered(self) -> Iterator[str]:
        values = map(dict.get, self._owners, self._names)
        for path, now, before in zip(self._paths, values, self._values, strict=True):
            if not _is_switch(now) or now != before:
                yield path

    def inspect(self) -> str | None:
        """The thorough look. What it finds lasts."""
        now = plain_attributes(self._module)
        own = set(self._paths)
        steered = [
            name
            for name, value in self.attributes.items()
            if name not in own
            and not name.endswith("training")
            and repr(now.get(name)) != repr(value)
        ]
        if steered:
            self.lasting = f"{CHANGED}: {steered[0]}"
        elif self._trace() != self._traces:
            self.lasting = CHANGED
        return self.lasting

    def _trace(self) -> bytes:
        """A few values from all over each weight."""
        dense = [t.detach() for t in weights(self._module) if t.layout == torch.strided]
        picks = [
            t.as_strided((4,), (t.numel() // 4,))
            if t.is_contiguous() and t.numel() >= 4
            else t[(slice(2),) * t.ndim].flatten()
            for t in dense
            if not t.is_quantized
        ]
        return torch.cat(picks).double().cpu().numpy().tobytes() if picks else b""

    def _hooked(self) -> bool:
        """The outer module's own hooks run around `forward`, and so around an engine too."""
        hooks = [
            *registry._global_forward_hooks.values(),
            *registry._global_forward_pre_hooks.values(),
        ]
        for part in self.parts.values():
            if part is not self._outer:
                hooks += [hook for name in _HOOKS for hook in vars(part).get(name, {}).values()]
        # weight_norm and transformers' capture of hidden states only compute the outputs.
        harmless = ("torch.nn.utils", "transformers.")
        return any(not str(getattr(hook, "__module__", "")).startswith(harmless) for hook in hooks)


def _is_switch(value: object) -> bool:
    """A value that a handler may set to steer the module, such as the name of an adapter."""
    if type(value) in (list, set, dict):
        items = [*value.values()] if isinstance(value, dict) else [*value]  # type: ignore[misc]
        return len(items) <= 8 and all(type(item) is str or is_plain(item) for item in items)
    return value is None or type(value) is str or is_plain(value)


def _has_modes(part: nn.Module) -> bool:
    if isinstance(part, torch.jit.ScriptModule):
        return False  # asking is slow; the builder finds its dropout by calling it twice
    return isinstance(part, _MODAL) and getattr(part, "p", getattr(part, "dropout", 1)) != 0
