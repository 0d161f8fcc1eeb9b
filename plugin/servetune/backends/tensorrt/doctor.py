"""Whether TensorRT loads, suits torch's CUDA, and has ModelOpt and Polygraphy beside it."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Iterator

from packaging.requirements import Requirement

from servetune.backends.finding import Finding
from servetune.backends.tensorrt import modelopt
from servetune.backends.tensorrt.library import describe, extra, load_library, logger, trt
from servetune.errors import ServeTuneError, one_line

SUBJECT, REMEDY = "TensorRT", "Install a release of it that suits the GPU's driver."


def check() -> Iterator[Finding]:
    yield from check_modelopt()
    yield from check_build()
    yield check_library()


def check_modelopt() -> Iterator[Finding]:
    """ModelOpt names its releases of onnx only in an extra that we avoid, so pip may not know."""
    try:
        declared = importlib.metadata.requires("nvidia-modelopt") or []
    except importlib.metadata.PackageNotFoundError:
        found = "not installed, so TensorRT has FP16 and FP32; it would add BF16, INT8 and FP8"
        yield Finding("ModelOpt", "warning", found, modelopt.remedy())
        return
    version = importlib.metadata.version("onnx")
    for needed in map(Requirement, declared):
        applies = needed.marker is None or needed.marker.evaluate({"extra": "onnx"})
        if needed.name == "onnx" and applies and version not in needed.specifier:
            found = f"it supports onnx{needed.specifier}, but {version} is installed"
            yield Finding(
                "ModelOpt", "warning", found, f"Run: pip install 'onnx{needed.specifier}'"
            )


def check_build() -> Iterator[Finding]:
    """There is a build for each CUDA, and the driver may be too old for any but torch's."""
    import torch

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


def check_library() -> Finding:
    remedy = (
        f'In the checkout, run: pip install ".[{extra("tensorrt")}]" '
        f'(".[{extra("tensorrt_rtx")}]" for an RTX card)'
    )
    try:
        load_library()
        importlib.import_module("polygraphy.backend.trt")
        if modelopt.is_installed():
            importlib.import_module("modelopt.onnx.quantization")
        trt.Builder(logger())
    except ServeTuneError as error:
        return Finding(SUBJECT, "warning", one_line(error).partition(". Run ")[0], remedy)
    except (ImportError, OSError, RuntimeError, TypeError) as error:
        return Finding(SUBJECT, "fault", one_line(error), remedy)
    tools = "ModelOpt and Polygraphy" if modelopt.is_installed() else "Polygraphy"
    return Finding(SUBJECT, "ok", f"{describe()}, with {tools}")
