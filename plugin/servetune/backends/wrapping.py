"""From a backend's bare engine to a runner."""

from __future__ import annotations

from pathlib import Path

import torch

from servetune import backends
from servetune.backends.cuda.runner import CudaRunner
from servetune.backends.guarded import Guarded
from servetune.backends.interface import Callee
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
    callee: Callee | None = None,
) -> Runner:
    """Load an engine file. `threads` is for the CPU, and `memory` for CUDA graphs."""
    device = torch.device(device or backends.DEVICES[backend])
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if callee:
        bare = backends.get(backend).load_beside(engine, str(device), callee)
    else:
        bare = backends.get(backend).load(engine, str(device), threads or torch.get_num_threads())
    if device.type == "cpu":
        return Guarded(bare, limits, padding)
    return CudaRunner(bare, engine, limits, padding, memory)
