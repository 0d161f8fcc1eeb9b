"""Whether AOTInductor has what it compiles with."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from servetune import backends
from servetune.backends.finding import REINSTALL, Finding

SUBJECT, REMEDY = "Inductor", f"{REINSTALL}: torch triton."
_GIVES = "it would add FP8, inputs of any size, and batches with no work on padding"


def missing_tool() -> str | None:
    from torch.utils.cpp_extension import CUDA_HOME

    if not shutil.which(os.environ.get("CXX", "g++")):
        return "a C++ compiler: install g++, or set CXX"
    if not (CUDA_HOME and Path(CUDA_HOME, "include/cuda.h").exists()):
        return "the CUDA toolkit's headers: install the toolkit, or set CUDA_HOME"
    return None


def check() -> Iterator[Finding]:
    backend = backends.get("inductor")
    if refusal := backend.unavailable():
        yield Finding(SUBJECT, "warning", f"not usable; {_GIVES}", refusal.what)
    elif lack := missing_tool():
        yield Finding(SUBJECT, "warning", f"cannot compile; {_GIVES}", f"It needs {lack}.")
    else:
        yield Finding(SUBJECT, "ok", backend.release())
