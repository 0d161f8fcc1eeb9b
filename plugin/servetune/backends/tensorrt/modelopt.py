"""INT8 and FP8 graphs as ModelOpt's own quantizer makes them: a second opinion on placement.

It also quantizes attention's products and residual sums, and calibrates for itself. It patches
ONNX Runtime's quantizer for the whole process, so call it only in a process of its own.
"""

from __future__ import annotations

import importlib.util
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

from servetune import versions
from servetune.backends.onnx import graph

WITHOUT_MODELOPT = "fp16", "fp32"
"""The precisions that TensorRT has even so."""


def is_installed() -> bool:
    return importlib.util.find_spec("modelopt") is not None


def remedy() -> str:
    """ModelOpt would replace an older torch, which is why no other extra installs it."""
    import torch

    run = 'In the checkout, run: pip install ".[modelopt]"'
    if sys.version_info >= (3, 11) and versions.release(torch) >= versions.MODELOPT_TORCH:
        return run
    least = versions.dotted(versions.MODELOPT_TORCH)
    return f"It needs Python 3.11 and torch {least}. With those: {run[0].lower()}{run[1:]}"


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._files = sorted(folder.iterdir())
        self.rewind()

    def get_first(self) -> graph.Feed:
        return load_file(self._files[0])

    def get_next(self) -> graph.Feed | None:
        return next(self._left, None)

    def rewind(self) -> None:
        self._left = map(load_file, self._files)


def quantize_with_modelopt(source: Path, target: Path, precision: str, batches: Path) -> None:
    """Only `max` calibration takes batches of mixed shapes."""
    from modelopt.onnx.quantization import quantize

    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        private, result = Path(scratch, "float.onnx"), Path(scratch, "quantized.onnx")
        graph.copy_model(source, private)  # ModelOpt rewrites its input
        quantize(
            str(private),
            quantize_mode=precision,
            calibration_method="max",
            calibration_data_reader=_Reader(batches),
            calibration_eps=["cpu"],
            use_external_data_format=graph.data_file(private).exists(),
            output_path=str(result),
            log_level="ERROR",
        )
        graph.copy_model(result, target)
