"""Whether there is room for a build or an engine, and giving memory back."""

from __future__ import annotations

import contextlib
import ctypes

import torch

from servetune.errors import ServeTuneError
from servetune.machine import free_memory


class TooLittleMemory(ServeTuneError):
    """The work is skipped, and tried again later."""


def is_out_of_memory(error: BaseException) -> bool:
    known = isinstance(error, (MemoryError, torch.OutOfMemoryError, TooLittleMemory))
    return known or names_lack_of_memory(str(error))


def names_lack_of_memory(text: str) -> bool:
    """Torch on the CPU, ONNX Runtime and TensorRT have no class of error for it."""
    words = ("out of memory", "allocate memory", "bad_alloc", "gpu memory", "memoryerror")
    return any(word in text.lower() for word in words)


def require_memory(device: torch.device, needed: int, purpose: str) -> None:
    if device.type == "cuda":
        kind, free = "GPU", torch.cuda.mem_get_info(device)[0]
    else:
        kind, free = "host", free_memory()
    if free < needed:
        raise TooLittleMemory(
            f"{purpose} needs about {needed / 1e6:.0f} MB of {kind} memory "
            f"and {max(free, 0) / 1e6:.0f} MB are free. Free some, or run fewer workers."
        )


def release_memory() -> None:
    """Have glibc return freed pages, or a worker would keep the size of its largest moment."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
