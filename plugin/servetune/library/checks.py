"""What can be wrong with a request to `build_engine`, found before any slow work."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Union

import torch

from servetune import backends
from servetune.backends.interface import Backend, Recipe
from servetune.backends.onnx import graph
from servetune.backends.options import BuildOptions
from servetune.errors import ServeTuneError, did_you_mean
from servetune.settings import GateSettings
from servetune.tuning.calibration.conform import CalibrationLimits
from servetune.tuning.calibration.sets import CalibrationSet

StrPath = Union[str, os.PathLike[str]]

AUTO = "auto"


def choose_backend(name: str, output: Path) -> Backend:
    """`auto` goes by the output's ending, and then by whether there is a GPU."""
    every = {n: kind for n, kind in backends.DEVICES.items() if backends.get(n).needs == "graph"}
    if (name := _one_of("The backend", name, [AUTO, *every])) != AUTO:
        return backends.get(name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    by_ending = (name for name in every if output.suffix.lower() in backends.get(name).endings)
    return backends.get(next(by_ending, None) or next(n for n in every if every[n] == device))


def choose_recipe(
    backend: Backend, precision: str, candidate: str | None, has_scales: bool
) -> Recipe | None:
    """None if the pipeline is to choose. A candidate's label holds its precision."""
    if candidate is None:
        subject = f"The precision for backend {backend.name}"
        precision = _one_of(subject, precision, backend.precisions)
        plain = [r for r in backend.recipes if r.precision == precision and not r.levelled]
        return min(plain, key=lambda r: (r.reads_batches, r.calibrated != has_scales, r.cost))
    if precision != "fp32":
        raise ServeTuneError("Both a precision and a candidate are given. Keep one.")
    known = {r.label: r for one in backend.recipes for r in (one, *backend.variants(one))}
    subject = f"The candidate for backend {backend.name}"
    return known.get(_one_of(subject, candidate, [AUTO, *known]))


def check_request(
    backend: Backend,
    recipe: Recipe | None,
    options: BuildOptions,
    gate: GateSettings | None,
    calibration: CalibrationSet | None,
    calibration_cache: StrPath | None,
    save_cache: StrPath | None,
) -> None:
    """Raise if something that is needed is missing, or something given would have no effect."""
    backend.release()
    backend.check(options)
    if (calibration_cache or save_cache) and (
        not recipe or recipe.levelled or not recipe.calibrated
    ):
        raise ServeTuneError(
            f"A calibration cache was named, but {recipe.label if recipe else AUTO} has no scales "
            "that one could hold. Leave it out, or choose the precision int8 or fp8."
        )
    if recipe and recipe.calibrated and not (calibration or calibration_cache):
        raise ServeTuneError(
            f"This {recipe.precision} build needs scales, but there is nothing to take them from. "
            "Give calibration data (--calibration) or a cache (--calibration-cache)."
        )
    if gate and gate.metric:
        raise ServeTuneError(
            f"gate.metric is {gate.metric}, but that names a file in a model archive. "
            "Pass the function itself to build_engine, as metric."
        )


def check_files(
    model: Path, limits: CalibrationLimits, cache: StrPath | None, written: Sequence[StrPath | None]
) -> None:
    """Raise if the model is broken, or an output is a folder or would replace another file."""
    files = graph.model_files(model, graph.check_model(model, max_bytes=limits.graph_bytes))
    taken = {Path(path).resolve() for path in (*files, cache) if path}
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
