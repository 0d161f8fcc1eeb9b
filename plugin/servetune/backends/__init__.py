"""The runtimes that engines are built for. Each quantizes, builds, loads and runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from servetune.backends.runner import Limits, Runner
    from servetune.traffic.padding import Padding

ONNXRUNTIME = "onnxruntime"
TENSORRT = "tensorrt"
ENGINE_FILE = {ONNXRUNTIME: "model.onnx", TENSORRT: "model.plan"}
SATURATION = "servetune.saturation"
"""The last output of an engine with statically quantized activations."""


def open_runner(
    backend: str,
    engine: Path,
    *,
    device: torch.device | str = "cuda",
    threads: int | None = None,
    limits: Limits | None = None,
    padding: Padding | None = None,
    memory: int = 2**30,
) -> Runner:
    """Load an engine file. `threads` is for the CPU; `device`, `padding` and `memory` the GPU."""
    if backend == ONNXRUNTIME:
        from servetune.backends.onnxruntime.runner import OnnxRuntimeRunner

        return OnnxRuntimeRunner(engine, threads, limits)
    from servetune.backends.tensorrt.runner import TensorRTRunner

    return TensorRTRunner(engine, device, limits, padding, memory)
