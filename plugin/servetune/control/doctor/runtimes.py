"""Checks that load native libraries. They run as a child process, so that a crash is a finding.

`python -m servetune.control.doctor.runtimes NAME` prints a line of JSON for each finding.
"""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator

from packaging.requirements import Requirement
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
        yield from check_modelopt()
        yield from check_tensorrt_build()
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


def check_modelopt() -> Iterator[Finding]:
    """ModelOpt names its releases of onnx only in an extra that we avoid, so pip may not know."""
    try:
        declared = importlib.metadata.requires("nvidia-modelopt") or []
    except importlib.metadata.PackageNotFoundError:
        return
    version = importlib.metadata.version("onnx")
    for needed in map(Requirement, declared):
        applies = needed.marker is None or needed.marker.evaluate({"extra": "onnx"})
        if needed.name == "onnx" and applies and version not in needed.specifier:
            found = f"it supports onnx{needed.specifier}, but {version} is installed"
            yield Finding(
                "ModelOpt", "warning", found, f"Run: pip install 'onnx{needed.specifier}'"
            )


def check_tensorrt_build() -> Iterator[Finding]:
    """There is a build for each CUDA, and the driver may be too old for any but torch's."""
    import torch

    from servetune.backends.tensorrt.library import extra

    installed = {str(dist.name).replace("_", "-") for dist in importlib.metadata.distributions()}
    for name in sorted(installed):
        build = re.fullmatch(r"((tensorrt(?:-rtx)?)-cu\d+)-bindings", name)
        if build and extra(build[2]) not in (build[1], build[2]):
            parts = sorted(n for n in installed if n == build[2] or n.startswith(build[1]))
            yield Finding(
                "TensorRT's CUDA",
                "warning",
                f"{build[1]} is installed, but torch has CUDA {torch.version.cuda}",
                f"Run: pip uninstall {' '.join(parts)}; then in the checkout: "
                f'pip install ".[{extra(build[2])}]"',
            )


def _tensorrt() -> Finding:
    from servetune.backends.tensorrt.library import describe, extra, load_library, logger, trt

    remedy = (
        f'In the checkout, run: pip install ".[{extra("tensorrt")}]" '
        f'(".[{extra("tensorrt_rtx")}]" for an RTX card)'
    )
    try:
        load_library()
        for module in ("polygraphy.backend.trt", "modelopt.onnx.quantization"):
            importlib.import_module(module)
        trt.Builder(logger())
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
