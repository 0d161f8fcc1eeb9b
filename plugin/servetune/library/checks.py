"""What can be wrong with a request to `build_engine`, found before any slow work."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from servetune.backends import ONNXRUNTIME, TENSORRT
from servetune.backends.onnx import quantizing as for_onnxruntime
from servetune.backends.tensorrt import convert as for_tensorrt
from servetune.backends.tensorrt.build import BuildOptions, check_options
from servetune.backends.tensorrt.library import load_library
from servetune.errors import ServeTuneError, did_you_mean
from servetune.settings import GateSettings
from servetune.tuning.calibration.sets import CalibrationSet

StrPath = str | os.PathLike[str]

CONVERTERS = {ONNXRUNTIME: for_onnxruntime, TENSORRT: for_tensorrt}
QUANTIZED = ("int8", "fp8")
_BY_SUFFIX = {".plan": TENSORRT, ".engine": TENSORRT, ".trt": TENSORRT, ".onnx": ONNXRUNTIME}


def choose(backend: str, precision: str, output: Path) -> tuple[str, str]:
    """The backend and the precision. `auto` goes by the output's ending, then by the GPU."""
    backend = _one_of("The backend", backend, ["auto", *CONVERTERS])
    if backend == "auto":
        default = TENSORRT if torch.cuda.is_available() else ONNXRUNTIME
        backend = _BY_SUFFIX.get(output.suffix.lower(), default)
    subject = f"The precision for backend {backend}"
    return backend, _one_of(subject, precision, CONVERTERS[backend].PRECISIONS)


def check_request(
    backend: str,
    precision: str,
    options: BuildOptions,
    gate: GateSettings | None,
    calibration: CalibrationSet | None,
    calibration_cache: StrPath | None,
    save_cache: StrPath | None,
) -> None:
    """Raise if something that is needed is missing, or something given would have no effect."""
    if backend == TENSORRT:
        load_library()
        check_options(options)
    elif given := [name for name, value in vars(options).items() if value not in (None, ())]:
        raise ServeTuneError(
            f"The option {given[0]} is TensorRT's, but the backend is {backend}. "
            "Leave it out, or choose the tensorrt backend."
        )
    if (calibration_cache or save_cache) and precision not in QUANTIZED:
        raise ServeTuneError(
            f"A calibration cache was named, but {precision} has no scales. "
            "Leave it out, or choose int8 or fp8."
        )
    needs_scales = save_cache or (backend == TENSORRT and precision in QUANTIZED)
    if needs_scales and not (calibration or calibration_cache):
        raise ServeTuneError(
            f"This {precision} build needs scales, but there is nothing to take them from. "
            "Give calibration data (--calibration) or a cache (--calibration-cache)."
        )
    if gate and gate.metric:
        raise ServeTuneError(
            f"gate.metric is {gate.metric}, but that names a file in a model archive. "
            "Pass the function itself to build_engine, as metric."
        )


def check_paths(read: Sequence[StrPath | None], written: Sequence[StrPath | None]) -> None:
    """Raise if an output is a folder, or would replace an input or another output."""
    taken = {Path(path).resolve() for path in read if path}
    for path in (Path(path) for path in written if path):
        if path.is_dir():
            raise ServeTuneError(f"{path} is a folder but should be a file to write. Name one.")
        if path.resolve() in taken:
            raise ServeTuneError(
                f"{path} would be written, but it is an input or another output. "
                "Choose a name of its own."
            )
        taken.add(path.resolve())


def _one_of(subject: str, value: str, choices: Collection[str]) -> str:
    if (word := value.strip().lower()) in choices:
        return word
    hint = did_you_mean(word, choices)
    raise ServeTuneError(
        f"{subject} is {value!r} but should be one of {', '.join(choices)}. {hint}"
    )
