"""From a backend's bare engine to a runner."""

from __future__ import annotations

from pathlib import Path

import torch

from servetune import backends
from servetune.backends.cuda.runner import CudaRunner
from servetune.backends.guarded import Guarded
from servetune.backends.runner import Limits, Runner
from servetune.traffic.padding import Padding


def open_runner(
    backend: str,
    engine: Path,
    *,
    device: torch.device | str | None = None,
    threads: int | None = None,
    limits: Limits | None = None,
    padding: Padding | None = None,
    memory: int = 2**30,
) -> Runner:
    """Load an engine file. `threads` is for the CPU, and `memory` for CUDA graphs."""
    device = torch.device(device or backends.DEVICES[backend])
    bare = backends.get(backend).load(engine, str(device), threads or torch.get_num_threads())
    if device.type == "cpu":
        return Guarded(bare, limits, padding)
    return CudaRunner(bare, engine, limits, padding, memory)
