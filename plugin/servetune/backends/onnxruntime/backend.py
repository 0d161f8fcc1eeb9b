"""ONNX Runtime on the CPU."""

from __future__ import annotations

from pathlib import Path

import onnxruntime

from servetune.backends.interface import Backend
from servetune.backends.onnx.session import Session


class OnnxRuntime(Backend):
    name, engine_file = "onnxruntime", "model.onnx"

    def release(self) -> str:
        return f"onnxruntime {onnxruntime.__version__}"

    def load(self, engine: Path, device: str, threads: int) -> Session:
        return Session(engine, threads)


BACKEND = OnnxRuntime()
