"""Finding OpenVINO, and what it can do on this CPU."""

from __future__ import annotations

import functools
import importlib.metadata
import os
from pathlib import Path
from typing import Any

from servetune.errors import Untunable

INSTALL = 'In the checkout, run: pip install ".[openvino]"'

_CPU_INFO = Path("/proc/cpuinfo")


@functools.cache
def release() -> str:
    """Found with no import, which would stall the requests of a worker that may never need it."""
    try:
        version = importlib.metadata.version("openvino")
    except importlib.metadata.PackageNotFoundError:
        raise Untunable("OpenVINO is not installed.", INSTALL, "backend") from None
    return f"openvino {version}{'+bf16' * has_bf16()}"


def has_bf16() -> bool:
    """Where the CPU has it, OpenVINO computes in it whatever is not quantized."""
    return _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text().split()


def openvino() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # else the import is reported to Intel
    return importlib.import_module("openvino")


@functools.cache
def core() -> Any:
    made = openvino().Core()
    made.set_property({"ENABLE_MMAP": False})  # a mapped file that is cut short kills the process
    return made
