"""Checks that load native libraries. They run as a child process, so that a crash is a finding.

`python -m servetune.control.doctor.runtimes NAME` prints a line of JSON for each finding.
"""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator

from packaging.version import Version

from servetune.control.doctor.finding import Finding
from servetune.errors import ServeTuneError, one_line


def check_torch() -> Iterator[Finding]:
    """PyTorch and its exporter, then the GPU and what tuning on it needs."""
    import torch

    importlib.import_module("onnxscript")
    found = f"torch {torch.__version__}"
    if Version(torch.__version__).release < (2, 11):
        yield Finding("PyTorch", "fault", found, "Run: pip install 'torch>=2.11'")
    else:
        yield Finding("PyTorch", "ok", found)

    if torch.cuda.is_available():
        names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
        yield Finding("GPU", "ok", ", ".join(names))
        if importlib.util.find_spec("nvgpu") is None:
            remedy = "Set disable_system_metrics=true in config.properties, or: pip install nvgpu"
            yield Finding("GPU metrics", "warning", "TorchServe's need nvgpu", remedy)
        yield _tensorrt()
    elif card := _listed_gpu():
        remedy = (
            f"Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}."
            if torch.version.cuda
            else "Install a CUDA build of PyTorch: see pytorch.org/get-started."
        )
        yield Finding("GPU", "warning", f"{card} is there, but {found} cannot use it", remedy)
    else:
        yield Finding("GPU", "ok", "none, so models are tuned for the CPU and need no TensorRT")


def _listed_gpu() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return listed.split(" (UUID")[0].strip() if listed.startswith("GPU") else None


def _tensorrt() -> Finding:
    from servetune.backends.tensorrt.library import describe, load_library

    remedy = 'In the checkout, run: pip install ".[tensorrt]" (".[tensorrt-rtx]" for an RTX card)'
    try:
        library = load_library()
        for module in ("polygraphy.backend.trt", "modelopt.onnx.quantization"):
            importlib.import_module(module)
        library.Builder(library.Logger(library.Logger.ERROR))
    except ServeTuneError as error:
        return Finding("TensorRT", "fault", one_line(error).partition(". Run ")[0], remedy)
    except (ImportError, OSError, RuntimeError, TypeError) as error:
        return Finding("TensorRT", "fault", one_line(error), remedy)
    return Finding("TensorRT", "ok", f"{describe()}, with ModelOpt and Polygraphy")


def check_onnxruntime() -> Iterator[Finding]:
    """ONNX Runtime runs a graph, and its quantizer imports."""
    import numpy as np
    import onnx.parser
    import onnxruntime

    importlib.import_module("onnxruntime.quantization")
    graph = '<ir_version: 9, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
    session = onnxruntime.InferenceSession(
        onnx.parser.parse_model(graph).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    session.run(None, {"x": np.ones(1, np.float32)})

    subject, found = "ONNX Runtime", f"onnxruntime {onnxruntime.__version__}"
    owners = sorted(set(importlib.metadata.packages_distributions().get("onnxruntime", ())))
    if len(owners) > 1:
        remedy = f"Run: pip uninstall {' '.join(owners)}; then install one of them."
        yield Finding(subject, "warning", f"{' and '.join(owners)} share one folder", remedy)
    elif Version(onnxruntime.__version__).release < (1, 32):
        found += " can stall requests while an engine loads"
        yield Finding(subject, "warning", found, "Run: pip install 'onnxruntime>=1.32'")
    else:
        yield Finding(subject, "ok", found)


if __name__ == "__main__":
    for finding in {"torch": check_torch, "onnxruntime": check_onnxruntime}[sys.argv[1]]():
        print(f"\n{json.dumps(dataclasses.asdict(finding))}", flush=True)
