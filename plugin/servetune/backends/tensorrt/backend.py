"""TensorRT or TensorRT-RTX, on an NVIDIA GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from servetune.backends.interface import Backend
from servetune.backends.tensorrt import library


class TensorRT(Backend):
    name, engine_file = "tensorrt", "model.plan"

    def release(self) -> str:
        return library.describe()

    def load(self, engine: Path, device: str, threads: int) -> Any:
        from servetune.backends.tensorrt.plans import Plans

        return Plans(engine, device)


BACKEND = TensorRT()
