"""ONNX in, engine out: the builder's pipeline, for a model that is tuned by hand."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch

from servetune import backends
from servetune.accuracy.evidence import Metric
from servetune.backends.files import replacing
from servetune.backends.interface import Backend, Order, Recipe
from servetune.backends.onnx import graph
from servetune.backends.options import BuildOptions
from servetune.errors import ServeTuneError, explained, one_line
from servetune.library import checks
from servetune.library.checks import StrPath
from servetune.library.given import Batches, FloatModel
from servetune.library.making import Choosing, FileMaker, FileSource
from servetune.library.profiles import profiles_to_try
from servetune.machine import usable_cores
from servetune.settings import GateSettings, Settings
from servetune.traffic.profile import Profile
from servetune.tuning.calibration import cache
from servetune.tuning.calibration.conform import CalibrationLimits, Inputs
from servetune.tuning.calibration.scales import check_method
from servetune.tuning.calibration.sets import CalibrationSet
from servetune.tuning.judging.gate import Exam, Gate
from servetune.tuning.pipeline import Pipeline

Outcome = Literal["pass", "undecided", "not run"]

_Verdict = tuple[Outcome, str, dict[str, float]]
_Progress = Callable[[str], object]

_DEFAULT_GATE = GateSettings()
_MIN_NEIGHBOURS = 0.9  # for a plain precision: a refusal ends a script, with no other candidate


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
    candidate: str = ""


def build_engine(
    model: StrPath,
    output: StrPath,
    *,
    backend: str = "auto",
    precision: str = "fp32",
    candidate: str | None = None,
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

    In place of a precision, `candidate` names one of the background builder's; with `auto`, all
    are raced and the builder's choice is written. Scales come from `calibration_cache` if given,
    else from `calibration`; with neither, INT8 on a CPU is dynamic. The gate compares with `model`
    on `validation` if given, else on rows that it holds out of `calibration`. `progress` is told
    each step as it starts. Every failure, and a refusal by the gate, is a ServeTuneError.
    """
    started = time.monotonic()
    path, target = Path(model), Path(output)
    chosen = checks.choose_backend(backend, target)
    has_scales = bool(calibration or calibration_cache or save_cache)
    recipe = checks.choose_recipe(chosen, precision, candidate, has_scales)
    options, threads = options or BuildOptions(), threads or usable_cores()
    device = torch.device(backends.DEVICES[chosen.name])
    check_method(method, percentile)
    checks.check_request(chosen, recipe, options, gate, calibration, calibration_cache, save_cache)

    progress("Checking the model and the data")
    written = [target, save_onnx, save_cache, options.timing_cache]
    checks.check_files(path, limits or CalibrationLimits(), calibration_cache, written)
    inputs, notes = Inputs(path), list[str]()
    calibration = _usable(calibration, inputs, "calibration", notes)
    validation = _usable(validation, inputs, "validation", notes)
    sets = [batches for batches in (calibration, validation) if batches]
    attempts = profiles_to_try(chosen, profiles, sets, list(inputs.specs.values()), notes)
    no_gate = _why_no_gate(device, gate, validation or calibration)
    if recipe is None and (no_gate or keep_float):
        cause = f"it cannot gate them: {no_gate}" if no_gate else "nodes are named in keep_float"
        raise ServeTuneError(f"The candidate is auto, which tries all, but {cause}. Name one.")
    named = candidate is not None
    if calibration_cache or not _learns(recipe, named):
        calibration = None
    tidied = named and not (keep_float or calibration_cache or save_cache)

    # Beside the output, since a temporary folder in memory may not hold a large model.
    with _drafts() as draft, TemporaryDirectory(dir=(engine := draft(target)).parent) as work:
        source = FileSource(
            device, Path(work), threads, path, calibration, method, percentile, named, tidied
        )
        maker, judge = FileMaker(chosen, source, target.name, attempts, options), None
        if gate and not no_gate:
            maker.samples = _hold_out(source, sets[-1], gate, inputs.fixed_batch)
            judge = Gate(maker.samples, gate if named else _for_plain_precision(gate), metric)
        _prepare_scales(source, calibration_cache, progress)
        if recipe:
            progress(f"Converting to {recipe.label}, and building with {chosen.name}")
            order = maker.build(recipe._replace(keep_float=tuple(keep_float)))
            verdict = _gated(judge, maker, order, progress) if judge else ("not run", no_gate, {})
        else:
            assert judge is not None
            order, verdict = _best(maker, Choosing(judge, maker, progress))
        _write(chosen, order, engine, draft, save_onnx, save_cache)
    built = tuple(map(Profile.from_dict, order.profiles))
    if attempts and list(built) != attempts[0]:
        notes.append("The model did not build with headroom: profiles end at the shapes seen.")
    return BuildResult(
        target,
        chosen.name,
        order.recipe.precision,
        built,
        *verdict,
        random=bool(calibration and calibration.random),
        notes=tuple(notes),
        seconds=time.monotonic() - started,
        candidate=order.recipe.label,
    )


def _learns(recipe: Recipe | None, named: bool) -> bool:
    """Whether it takes anything from calibration data. The plain precision FP16 does not."""
    if recipe is None or recipe.calibrated or recipe.levelled or recipe.reads_batches:
        return True
    return named and recipe.precision == "fp16"


def _for_plain_precision(gate: GateSettings) -> GateSettings:
    given = "min_neighbours" in gate.model_fields_set
    return gate if given else gate.model_copy(update={"min_neighbours": _MIN_NEIGHBOURS})


def _hold_out(source: FileSource, data: CalibrationSet, gate: GateSettings, fixed: bool) -> Batches:
    """The gate's rows. Where the same set is to calibrate, the source keeps only its share."""
    batches = Batches(FloatModel(source.model, source.device, source.threads), data, gate)
    if source.calibration is data:
        source.calibration = batches.divide(fixed)
    elif source.calibration:
        batches.set_apart(source.calibration)
    return batches


def _prepare_scales(source: FileSource, file: StrPath | None, progress: _Progress) -> None:
    if file:
        source.known[None] = cache.ranges_from_scales(cache.read_calibration_cache(file))
    elif source.calibration:
        rows = sum(next((len(a) for a in f.values() if a.ndim), 1) for f in source.calibration)
        progress(f"Calibrating on {rows} rows with method {source.method}")


def _gated(gate: Gate, maker: FileMaker, order: Order, progress: _Progress) -> _Verdict:
    """If calibration saw every row, those rows can refuse the engine but cannot pass it."""
    progress("Comparing with the float model")
    try:
        with explained("The engine does not load", "Try another precision or backend."):
            engine = maker.load(maker.route(order.recipe), order.engine.parent)
    except ServeTuneError as error:  # An engine for another GPU, say.
        return "not run", one_line(error).rstrip("."), {}
    with contextlib.closing(engine):
        outcome, reason, figures = gate.examine_all(engine, exam := Exam())
        if not exam.evidence.rows and outcome != "refuse":
            maker.samples.calibrated.clear()
            outcome, reason, figures = gate.examine_all(engine, exam)
            if outcome != "refuse":
                rows, outcome = exam.evidence.rows, "undecided"
                reason = f"calibration saw all {rows} rows, so none was held out"
                reason = reason if rows else "no batch fits the engine's profiles"
    if outcome == "refuse":
        raise ServeTuneError(
            f"The gate refuses the engine, and nothing was written: {reason}. Try another "
            "precision or method, keep some nodes in float (--keep-float), or set the kind of "
            "an output or a limit (--gate)."
        )
    return outcome, reason, figures


def _best(maker: FileMaker, selection: Choosing) -> tuple[Order, _Verdict]:
    Pipeline(maker.source, [maker], selection, Settings()).run()
    selection.close()
    if selection.published is None:
        raise ServeTuneError(
            f"{selection.result()[1]} Nothing was written. Give more rows, or name a candidate."
        )
    report = next(report for report in reversed(selection.reports) if report.published)
    reason = f"{report.reason}; {report.speedup} times as fast as the float model on the CPU"
    return maker.orders[report.label], ("pass", reason, report.figures)


def _write(
    backend: Backend,
    order: Order,
    engine: Path,
    draft: Callable[[StrPath], Path],
    save_onnx: StrPath | None,
    save_cache: StrPath | None,
) -> None:
    for file in order.engine.parent.iterdir():
        shutil.copyfile(file, engine.with_name(file.name))
    if save_onnx:
        is_graph = backend.engine_file.endswith(".onnx")
        graph.copy_model(engine if is_graph else order.converted, draft(save_onnx))
    if save_cache and order.ranges is not None:
        cache.write_calibration_cache(draft(save_cache), cache.scales_from_ranges(order.ranges))


def _why_no_gate(
    device: torch.device, gate: GateSettings | None, batches: CalibrationSet | None
) -> str:
    if gate is None:
        return "it was turned off"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "there is no GPU here that torch can run the engine on"
    if batches is None:
        return "there is no calibration or validation data to run it on"
    return "random data says nothing about accuracy" if batches.random else ""


def _usable(
    batches: CalibrationSet | None, inputs: Inputs, role: str, notes: list[str]
) -> CalibrationSet | None:
    """The batches, checked against the model, without those that would ruin a scale."""
    if batches is None:
        return None

    def read(index: int) -> graph.Feed:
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
    remedy = "Choose a folder that you can write to and that has room."
    with explained("An output cannot be written", remedy, OSError), contextlib.ExitStack() as stack:
        yield lambda path: stack.enter_context(replacing(Path(path)))
