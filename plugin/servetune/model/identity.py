"""What makes an engine belong to a model and a machine: the fingerprint and the hardware."""

from __future__ import annotations

import contextlib
import hashlib
import platform
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from servetune import backends
from servetune.data import digest
from servetune.model.discovery import unwrapped

_CPU_FEATURES = {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm", "sve"}
_CHUNK = 2**22  # elements copied from a GPU at a time


class Hardware(NamedTuple):
    machine: str
    description: str
    """As in `RELEASE, RELEASE on MACHINE`, which `Current.can_run` reads."""


def hardware_of(device: torch.device, wanted: Collection[str] | None = None) -> Hardware:
    """Raises Untunable, saying what to install, if none of the `wanted` backends runs there."""
    releases = ", ".join(backend.release() for backend in backends.usable(device.type, wanted))
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        machine = f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    else:
        flags: set[str] = set()
        with contextlib.suppress(OSError):
            flags = set(Path("/proc/cpuinfo").read_text().split()) & _CPU_FEATURES
        machine = " ".join([platform.machine(), *sorted(flags)])
    return Hardware(machine, f"{releases} on {machine}")


def plain_attributes(module: nn.Module) -> dict[str, object]:
    """The numbers, flags and short words that steer a module's code, and those of its config."""
    found = {}
    for path, part in unwrapped(module).named_modules():
        config = vars(part).get("config")
        for owner, members in (("", vars(part)), ("config.", getattr(config, "__dict__", {}))):
            for name, value in list(members.items()):
                if is_plain(value) and not name.startswith("_") and "path" not in name:
                    found[f"{path}.{owner}{name}".lstrip(".")] = value
    return found


def is_plain(value: object) -> bool:
    if type(value) is tuple:
        return len(value) <= 8 and all(map(is_plain, value))
    return type(value) in (bool, int, float) or (type(value) is str and value.isidentifier())


def computed(owner: object) -> list[str]:
    """What weight_norm, spectral_norm and pruning compute afresh before each call."""
    hooks = vars(owner).get("_forward_pre_hooks", {}).values()
    stock = [hook for hook in hooks if type(hook).__module__.startswith("torch.nn.utils")]
    return [getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in stock]


def weights_digest(modules: Mapping[str, nn.Module], portable: bool = False) -> str:
    """A `portable` one is also that of a pickled copy. Archives' targets are named by the other."""
    hasher = hashlib.sha256()
    for path, module in sorted(modules.items()):
        for name, tensor in _tensors(unwrapped(module), portable):
            hasher.update(f"{path}.{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            for chunk in tensor_bytes(tensor):
                hasher.update(chunk)
    return hasher.hexdigest()[:16]


def tensor_bytes(tensor: torch.Tensor) -> Iterator[memoryview]:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    for chunk in dense.reshape(-1).split(_CHUNK) if dense.numel() else ():
        yield chunk.contiguous().cpu().view(torch.uint8).numpy().data


def _tensors(module: nn.Module, portable: bool) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()
    for path, part in module.named_modules():
        loose = [(k, v) for k, v in list(vars(part).items()) if type(v) is torch.Tensor]
        loose = [(k, v) for k, v in loose if not (portable and k in computed(part))]
        yield from ((f"{path}.{k}", v) for k, v in loose if k[0] != "_" and v.is_leaf)
    if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward"):
        graph: Any = module.inlined_graph
        for index, node in enumerate(graph.findAllNodes("prim::Constant")):
            if node.hasAttribute("value") and node.kindOf("value") == "t":
                yield f"constant.{0 if portable else index}", node.t("value")


def code_digest(modules: Mapping[str, nn.Module], model_dir: Path | None) -> str:
    """Of the Python files at the top of the archive and of the source of every layer."""
    files = set(model_dir.glob("*.py") if model_dir else ())
    scripts = []
    for module in modules.values():
        for part in unwrapped(module).modules():
            if isinstance(part, torch.jit.ScriptModule):
                with contextlib.suppress(AttributeError, RuntimeError):
                    scripts.append(part.code)
            elif file := getattr(sys.modules.get(type(part).__module__), "__file__", None):
                files.add(Path(file))
    texts = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]
    return digest(sorted(set(texts)), scripts, torch.__version__)
