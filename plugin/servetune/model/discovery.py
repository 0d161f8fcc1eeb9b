"""Finding the `nn.Module`s that a handler holds."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType

import torch
from torch import nn

from servetune.errors import Untunable, did_you_mean
from servetune.model.sessions import is_session, module_of

_DEPTH = 4
_BREADTH = 256


def find_modules(roots: Iterable[object], wanted: Sequence[str] | None) -> dict[str, nn.Module]:
    """The outermost modules with weights, or the `wanted` ones, by their attribute paths."""
    held = dict(reachable(roots))
    if wanted:
        return _outermost({path: _resolve(path, held) for path in wanted})
    if not (found := _outermost(held)):
        raise Untunable(
            "The handler holds no torch.nn.Module with weights.",
            "Tuning starts once it keeps one in an attribute or a global.",
        )
    return {k: v for path, module in found.items() for k, v in _tunable_parts(path, module)}


def holds_any(roots: Iterable[object], modules: Iterable[nn.Module]) -> bool:
    """Whether the handler can still reach one of these modules."""
    wanted = set(map(id, modules))
    return any(id(part) in wanted for _, found in reachable(roots) for part in found.modules())


def reachable(roots: Iterable[object]) -> Iterator[tuple[str, nn.Module]]:
    """Every module with weights that the roots hold, with its path. One may be inside another.

    Where there is none, their ONNX Runtime sessions stand for modules.
    """
    queue: deque[tuple[tuple[str, ...], object]] = deque(((), root) for root in roots)
    seen: set[int] = set()
    paths: set[str] = set()
    sessions = {}
    while queue:
        path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        name = ".".join(path) or "handler"
        if issubclass(type(value), nn.Module) and isinstance(value, nn.Module):
            if isinstance(value, (nn.ModuleList, nn.ModuleDict)):
                queue.extend(((*path, key), child) for key, child in value.named_children())
            elif (weights(value) or _is_frozen(value)) and name not in paths:
                paths.add(name)
                yield name, value
        elif is_session(value):
            sessions[name] = value
        elif len(path) < _DEPTH:
            members = itertools.islice(_members(value, is_root=not path), _BREADTH)
            queue.extend(((*path, str(key)), member) for key, member in members)
    for name, session in () if paths else sessions.items():
        if module := module_of(session):
            yield name, module


def end_training(roots: list[object]) -> list[nn.Module]:
    """Clear the flags as the user's `eval()` will. Returns the layers that had one.

    Not by `eval()` itself, which some layers override to change their weights.
    """
    layers = [layer for _, module in reachable(roots) for layer in module.modules()]
    training = [layer for layer in layers if getattr(layer, "training", False)]
    for layer in training:
        layer.training = False
    return training


def _is_frozen(module: nn.Module) -> bool:
    """`torch.jit.freeze` turns weights into constants of the graph."""
    return isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training")


def _members(value: object, is_root: bool) -> Iterable[tuple[object, object]]:
    kind = type(value)
    if issubclass(kind, (type, FunctionType, torch.Tensor, ModuleType)) and not is_root:
        return ()
    if isinstance(value, dict):
        return list(itertools.islice(value.items(), _BREADTH))
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    members = getattr(value, "__dict__", None)
    return [(k, v) for k, v in list(members.items()) if k[:2] != "__"] if members else ()


def _outermost(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    inner = {id(m) for module in modules.values() for m in module.modules() if m is not module}
    return {path: module for path, module in modules.items() if id(module) not in inner}


def _tunable_parts(path: str, module: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    """A SentenceTransformer passes one dict along and changes it; the network is inside."""

    def comes_from(package: str, candidate: nn.Module) -> bool:
        return any(base.__module__.split(".")[0] == package for base in type(candidate).__mro__)

    if not comes_from("sentence_transformers", module):
        return [(path, module)]
    inner = {
        f"{path}.{n}": m for n, m in module.named_modules() if n and comes_from("transformers", m)
    }
    return _outermost(inner).items() or [(path, module)]


def _resolve(path: str, found: dict[str, nn.Module]) -> nn.Module:
    named = {
        f"{root}.{name}".rstrip("."): module
        for root, outer in found.items()
        for name, module in unwrapped(outer).named_modules()
    } | found
    module = named.get(path.removeprefix("self."))
    if module is None:
        what = f"servetune.modules names {path} but the handler has no such module."
        hint = did_you_mean(path, named) or "It holds none at all."
        raise Untunable(what, hint, "setting", "modules")
    return module


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    inner = module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None
    return module if inner is None else inner


def weights(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def device_of(modules: Iterable[nn.Module]) -> torch.device:
    """The one device that holds all the weights."""
    devices = {tensor.device for module in modules for tensor in weights(module)}
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise Untunable(
            f"The weights lie on {', '.join(sorted(map(str, devices)))}, but only the CPU or one "
            "CUDA device can be tuned for.",
            "Name the modules of one device in servetune.modules.",
        )
    return devices.pop() if devices else torch.device("cpu")
