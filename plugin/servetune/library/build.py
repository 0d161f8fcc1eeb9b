"""ONNX in, engine out: the steps of the background builder, for one model and one precision."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from servetune.accuracy.evidence import Metric
from servetune.backends import ONNXRUNTIME, TENSORRT
from servetune.backends.files import replacing
from servetune.backends.onnx import graph
from servetune.backends.onnx.graph import Feed, Ranges, TensorSpec
from servetune.backends.tensorrt.build import BuildOptions, build_plan
from servetune.backends.wrapping import open_runner
from servetune.errors import ServeTuneError, one_line
from servetune.library.checks import (
    CONVERTERS,
    QUANTIZED,
    StrPath,
    check_paths,
    check_request,
    choose,
)
from servetune.library.onnx_gate import gate_engine
from servetune.library.profiles import checked_profiles, fitted_profiles
from servetune.machine import usable_cores
from servetune.settings import GateSettings
from servetune.traffic.profile import Profile
from servetune.tuning.calibration import cache, holdout
from servetune.tuning.calibration.conform import CalibrationLimits, Inputs
from servetune.tuning.calibration.scales import check_method, collect_ranges
from servetune.tuning.calibration.sets import CalibrationSet

Outcome = Literal["pass", "undecided", "not run"]

_DEFAULT_GATE = GateSettings()


@dataclass(frozen=True)
class BuildResult:
    """What `build_engine` made, and how far it can be trusted."""

    path: Path
    backend: str
    precision: str
    profiles: tuple[Profile, ...]
    verdict: Outcome
    """The gate's. A refusal is an error instead."""
    reason: str
    figures: dict[str, float]
    random: bool
    """Calibrated on random data: good for trials of speed only."""
    notes: tuple[str, ...]
    seconds: float


def build_engine(
    model: StrPath,
    output: StrPath,
    *,
    backend: str = "auto",
    precision: str = "fp32",
    calibration: CalibrationSet | None = None,
    validation: CalibrationSet | None = None,
    method: str = "max",
    percentile: float = 99.99,
    calibration_cache: StrPath | None = None,
    keep_float: Collection[str] = (),
    profiles: Sequence[Profile] = (),
    options: BuildOptions | None = None,
    gate: GateSettings | None = _DEFAULT_GATE,
    metric: Metric | None = None,
    save_onnx: StrPath | None = None,
    save_cache: StrPath | None = None,
    limits: CalibrationLimits | None = None,
    threads: int | None = None,
    progress: Callable[[str], object] = lambda step: None,
) -> BuildResult:
    """Convert `model` to `precision`, build it, gate it, and only then write any file.

    Scales come from `calibration_cache` if given, else from `calibration`; with neither, ONNX
    Runtime's INT8 is dynamic. The gate compares with `model` on `validation` if given, else on
    rows that it holds out of `calibration`. `progress` is told each step as it starts. Every
    failure, and a refusal by the gate, is a ServeTuneError.
    """
    started = time.monotonic()
    source, target = Path(model), Path(output)
    backend, precision = choose(backend, precision, target)
    options, threads = options or BuildOptions(), threads or usable_cores()
    check_method(method, percentile)
    check_request(backend, precision, options, gate, calibration, calibration_cache, save_cache)

    progress("Checking the model and the data")
    loaded = graph.check_model(source, max_bytes=(limits or CalibrationLimits()).graph_bytes)
    inputs, files = graph.inputs(loaded), graph.model_files(source, loaded)
    del loaded
    check_paths([*files, calibration_cache], [target, save_onnx, save_cache, options.timing_cache])
    notes: list[str] = []
    calibration = _usable(calibration, source, "calibration", notes)
    validation = _usable(validation, source, "validation", notes)
    sets = [batches for batches in (calibration, validation) if batches]
    attempts = _profiles_to_try(backend, profiles, sets, inputs, notes)
    gate_data = validation or calibration
    no_gate = _why_no_gate(backend, gate, gate_data)

    ranges: Ranges | None = None
    seen: frozenset[int] = frozenset()
    random = False
    if calibration_cache:
        ranges = cache.ranges_from_scales(cache.read_calibration_cache(calibration_cache))
    elif calibration and precision in QUANTIZED:
        shared = not (no_gate or validation)
        used, seen = holdout.hold_out(calibration, inputs) if shared else holdout.whole(calibration)
        progress(f"Calibrating on {len(seen)} rows with method {method}")
        ranges = collect_ranges(source, used, method, percentile=percentile, threads=threads)
        random = calibration.random

    with _drafts() as draft:
        engine = draft(target)
        # Beside the output, since a temporary folder in memory may not hold a large model.
        with tempfile.TemporaryDirectory(dir=engine.parent) as folder:
            converted = engine if backend == ONNXRUNTIME else Path(folder, source.name)
            progress(f"Converting to {precision}")
            CONVERTERS[backend].convert(
                source, converted, precision, ranges=ranges, keep_float=keep_float
            )
            built: list[Profile] = []
            if backend == TENSORRT:
                progress("Building the TensorRT engine")
                built = _build(converted, engine, attempts, options, notes)
            if save_onnx:
                graph.copy_model(converted, draft(save_onnx))
        if save_cache and ranges is not None:
            cache.write_calibration_cache(draft(save_cache), cache.scales_from_ranges(ranges))

        verdict: tuple[Outcome, str, dict[str, float]] = ("not run", no_gate or "", {})
        if gate and gate_data and not no_gate:
            progress("Comparing with the float model")
            verdict = _gate(backend, engine, source, gate_data, seen, gate, metric, threads)
    seconds = time.monotonic() - started
    return BuildResult(
        target, backend, precision, tuple(built), *verdict, random, tuple(notes), seconds
    )


def _gate(
    backend: str,
    engine: Path,
    source: Path,
    batches: CalibrationSet,
    seen: frozenset[int],
    settings: GateSettings,
    metric: Metric | None,
    threads: int | None,
) -> tuple[Outcome, str, dict[str, float]]:
    device = "cuda" if backend == TENSORRT else "cpu"
    try:
        runner = open_runner(backend, engine, device=device, threads=threads)
    except ServeTuneError as error:  # An engine for another GPU, say.
        return "not run", one_line(error).rstrip("."), {}
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise ServeTuneError(
            f"The engine does not load ({one_line(error)}). Try another precision or backend."
        ) from error
    with contextlib.closing(runner):
        outcome, reason, figures = gate_engine(
            runner, source, batches, seen, settings, device=device, threads=threads, metric=metric
        )
    if outcome == "refuse":
        raise ServeTuneError(
            f"The gate refuses the engine, and nothing was written: {reason}. Try another "
            "precision or method, keep some nodes in float (--keep-float), or set the kind of "
            "an output or a limit (--gate)."
        )
    return outcome, reason, figures


def _why_no_gate(
    backend: str, gate: GateSettings | None, batches: CalibrationSet | None
) -> str | None:
    if gate is None:
        return "it was turned off"
    if backend == TENSORRT and not torch.cuda.is_available():
        return "there is no GPU here that torch can run the engine on"
    if batches is None:
        return "there is no calibration or validation data to run it on"
    return "random data says nothing about accuracy" if batches.random else None


def _profiles_to_try(
    backend: str,
    given: Sequence[Profile],
    sets: list[CalibrationSet],
    inputs: list[TensorSpec],
    notes: list[str],
) -> list[list[Profile]]:
    given = [given] if isinstance(given, Profile) else given
    if backend == ONNXRUNTIME:
        if given:
            notes.append("ONNX Runtime takes every shape, so the profiles were not needed.")
        return []
    counts = [count for batches in sets for count in batches.shape_counts()]
    if counts and not given:
        return [fitted_profiles(counts, inputs, headroom=room) for room in (True, False)]
    checked = checked_profiles(given, inputs)
    if outside := sum(n for shapes, n in counts if not any(p.fits(shapes) for p in checked)):
        notes.append(f"{outside} of the batches fit no profile: the engine cannot run them.")
    return [checked]


def _build(
    source: Path,
    engine: Path,
    attempts: list[list[Profile]],
    options: BuildOptions,
    notes: list[str],
) -> list[Profile]:
    """Build with the first profiles that work. Headroom may pass the sizes that a model takes."""
    first, last = attempts[0], attempts[-1]
    if first != last:
        with contextlib.suppress(ServeTuneError):
            build_plan(source, engine, first, options)
            return first
        notes.append("The model did not build with headroom: profiles end at the shapes seen.")
    build_plan(source, engine, last, options)
    return last


def _usable(
    batches: CalibrationSet | None, model: Path, role: str, notes: list[str]
) -> CalibrationSet | None:
    """The batches, checked against the model, without those that would ruin a scale."""
    if batches is None:
        return None
    inputs = Inputs(model)

    def read(index: int) -> Feed:
        return inputs.conform(f"Batch {index} of the {role} set", batches[index])

    sound = CalibrationSet(len(batches), read, random=batches.random).screened()
    if dropped := len(batches) - len(sound):
        notes.append(
            f"{dropped} of {len(batches)} {role} batches were left out: "
            "they hold NaN, infinity or absurd values."
        )
    return sound


@contextlib.contextmanager
def _drafts() -> Iterator[Callable[[StrPath], Path]]:
    """Hands out a draft for each output. They replace the outputs only if the block succeeds."""
    try:
        with contextlib.ExitStack() as stack:
            yield lambda path: stack.enter_context(replacing(Path(path)))
    except OSError as error:
        raise ServeTuneError(
            f"An output cannot be written ({one_line(error)}). "
            "Choose a folder that you can write to and that has room."
        ) from error
