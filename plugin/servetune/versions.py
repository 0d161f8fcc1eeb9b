"""What differs between the supported releases of Python, torch and ONNX Runtime."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, overload

from packaging.version import Version

if TYPE_CHECKING:
    from tarfile import TarFile

_A = TypeVar("_A")
_B = TypeVar("_B")
_C = TypeVar("_C")
_ENDED = object()

OLDEST_TORCH = 2, 4
EXPORTING_TORCH = 2, 11
MODELOPT_TORCH = 2, 10
BLOCKS_ONNXRUNTIME = 1, 23
"""The first whose MatMulNBits has fast kernels for 8 bits."""

TRY_NEWER_TORCH = "This torch exports by tracing; 2.11 and later take more modules."

_RUN_MODULE = (
    "import sys; del sys.path[0], sys.argv[:2]; import runpy; "
    "runpy.run_module(sys.argv[0], run_name='__main__', alter_sys=True)"
)
_LEAD_GROUP = "import os, sys; os.setpgrp(); os.execv(sys.argv[1], sys.argv[1:])"


@overload
def zip_equal(a: Iterable[_A], b: Iterable[_B], /) -> Iterator[tuple[_A, _B]]: ...
@overload
def zip_equal(
    a: Iterable[_A], b: Iterable[_B], c: Iterable[_C], /
) -> Iterator[tuple[_A, _B, _C]]: ...
@overload
def zip_equal(*iterables: Iterable[Any]) -> Iterator[tuple[Any, ...]]: ...
def zip_equal(*iterables: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """`zip`, but raises ValueError where the lengths differ."""
    if sys.version_info >= (3, 10):
        return zip(*iterables, strict=True)
    return _zip_equal(iterables)


def _zip_equal(iterables: tuple[Iterable[Any], ...]) -> Iterator[tuple[Any, ...]]:
    for items in itertools.zip_longest(*iterables, fillvalue=_ENDED):
        for item in items:
            if item is _ENDED:
                raise ValueError("zip() arguments differ in length")
        yield items


def python_module(name: str) -> list[str]:
    """The command `python -u -P -m name`, which imports nothing from the working folder."""
    safely = ["-P"] if sys.version_info >= (3, 11) else ["-c", _RUN_MODULE]
    return [sys.executable, "-u", *safely, "-m", name]


def in_own_group(command: list[str]) -> dict[str, Any]:
    """The arguments of `subprocess.Popen` for a command that leads a new process group."""
    if sys.version_info >= (3, 11):
        return {"args": command, "process_group": 0}
    # `preexec_fn` can deadlock in a process that has threads.
    return {"args": [sys.executable, "-I", "-S", "-c", _LEAD_GROUP, *command]}


def extract_files(tar: TarFile, folder: Path) -> None:
    """Unpack plain files and folders, and nothing outside `folder`."""
    if hasattr(tar, "extraction_filter"):  # from 3.9.17, 3.10.12 and 3.11.4
        tar.extractall(folder, filter="data")
        return
    for member in tar:
        inside = (folder / member.name).resolve().is_relative_to(folder.resolve())
        if not inside or not (member.isfile() or member.isdir()):
            raise ValueError(f"{member.name!r} is not a plain file inside the archive")
        tar.extract(member, folder, set_attrs=False)
        (folder / member.name).chmod(member.mode & 0o755 | (0o700 if member.isdir() else 0o600))


def release(package: ModuleType) -> tuple[int, ...]:
    return Version(package.__version__).release


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def traces() -> bool:
    """Whether torch's newer exporter is too young, so that a module is exported by tracing."""
    import torch

    return release(torch) < EXPORTING_TORCH


def mended_exporter() -> contextlib.AbstractContextManager[object]:
    """Torch 2.4 cannot export attention that is given a `scale`, as ViT's and Whisper's are."""
    from unittest.mock import patch

    import torch

    if release(torch) >= (2, 5):
        return contextlib.nullcontext()
    helpers = importlib.import_module("torch.onnx._internal.jit_utils")
    usual = helpers._const_if_tensor

    def constant(graph: object, value: object) -> object:
        return usual(graph, torch.tensor(value) if isinstance(value, float) else value)

    return patch.object(helpers, "_const_if_tensor", constant)


def one_table_of_operators() -> contextlib.AbstractContextManager[object]:
    """For each export, torch would spend over a second parsing onnxscript's source again."""
    from unittest.mock import patch

    try:
        tables = importlib.import_module("torch.onnx._internal.exporter._registration")
        registry = tables.ONNXRegistry
        return patch.object(registry, "from_torchlib", staticmethod(_once(registry.from_torchlib)))
    except (ImportError, AttributeError):
        return contextlib.nullcontext()


_once = functools.cache(functools.cache)


def finds_external_weights() -> bool:
    """Whether ONNX Runtime can be told where the weights lie of a model that it gets as bytes."""
    import onnxruntime

    return release(onnxruntime) >= (1, 21)


def uncompiled(function: Any) -> Any:
    """Dynamo may trace through it, but does not compile it, or its callees, on their own."""
    from torch._C._dynamo import eval_frame
    from torch.compiler import is_dynamo_compiling

    frames: Any = eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # from torch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    def outside_dynamo(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        return _without_compiler(function, args, kwargs)

    outside_dynamo.__code__ = outside_dynamo.__code__.replace()  # Dynamo knows a method by its code
    frames.skip_code(outside_dynamo.__code__)
    frames.skip_code(_without_compiler.__code__)
    return outside_dynamo


def _without_compiler(function: Any, args: Any, kwargs: Any) -> Any:
    """Apart, since cloudpickle may copy a wrapper with all that it has closed over."""
    frames = vars(sys.modules["torch"])["_C"]._dynamo.eval_frame
    compiler = frames.set_eval_frame(None)
    try:
        return function(*args, **kwargs)
    finally:
        frames.set_eval_frame(compiler)


def storage_users(address: int) -> float:
    """How many hold the storage at this address. Infinite where torch does not tell."""
    import torch

    count = getattr(torch._C, "_storage_Use_Count", None)  # older releases have it only with CUDA
    return count(address) if count else math.inf


def end_allocating_to_pool(device: int, pool: object) -> None:
    """Of a CUDA graph's capture."""
    import torch

    native = vars(torch._C)
    end = native.get("_cuda_endAllocateToPool") or native["_cuda_endAllocateCurrentStreamToPool"]
    end(device, pool)
