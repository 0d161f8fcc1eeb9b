"""`servetune build`"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Optional

import typer
from pydantic import TypeAdapter, ValidationError
from rich.console import Console

from servetune.control.profile_text import parse_profiles
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.model_config import apply_overrides, parse_assignments
from servetune.hosts.torchserve.processes import exit_on_signals
from servetune.machine import usable_cores
from servetune.quantities import AMBIGUOUS, Bytes
from servetune.settings import GateSettings, parse_settings

if TYPE_CHECKING:
    from servetune.library.build import BuildResult

_DATA, _GATE, _TENSORRT, _LIMITS = "Calibration", "Gate", "TensorRT", "Limits"


def _option(panel: Optional[str], text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **details)


def build(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The float model.")],
    output: Annotated[Path, _option(None, "The engine to write.", "--output", "-o")],
    backend: Annotated[
        str, _option(None, "onnxruntime, openvino, tensorrt; auto goes by the output's ending.")
    ] = "auto",
    precision: Annotated[str, _option(None, "fp32, fp16, bf16, int8 or fp8.")] = "fp32",
    candidate: Annotated[
        Optional[str], _option(None, "In place of a precision: int8-smoothed, say. auto races all.")
    ] = None,
    save_onnx: Annotated[Optional[Path], _option(None, "Also write the converted graph.")] = None,
    keep_float: Annotated[
        Optional[list[str]], _option(None, "A node to leave in float. Repeatable.", metavar="NODE")
    ] = None,
    threads: Annotated[Optional[int], _option(None, "For calibration and the gate.", min=1)] = None,
    calibration: Annotated[
        Optional[Path], _option(_DATA, "A folder of batches, or one .npz or .npy file to cut up.")
    ] = None,
    random_data: Annotated[
        bool, _option(_DATA, "Calibrate on random data, for trials of speed.", "--random")
    ] = False,
    shapes: Annotated[
        Optional[str], _option(_DATA, "Of a step of one file, or of random data: x:2x3x64x64,t:1.")
    ] = None,
    cast: Annotated[
        Optional[list[str]],
        _option(_DATA, "An input to cast to the model's dtype. Repeatable.", metavar="INPUT"),
    ] = None,
    method: Annotated[str, _option(_DATA, "max, entropy or percentile.")] = "max",
    percentile: Annotated[float, _option(_DATA, "For the percentile method.")] = 99.99,
    calibration_cache: Annotated[
        Optional[Path], _option(_DATA, "Take the scales from this TensorRT calibration cache.")
    ] = None,
    save_cache: Annotated[Optional[Path], _option(_DATA, "Write a calibration cache.")] = None,
    validation: Annotated[
        Optional[Path], _option(_GATE, "Data for the gate, in place of held-out calibration rows.")
    ] = None,
    gate: Annotated[
        Optional[list[str]],
        _option(_GATE, "Such as min_cosine=0.995 or outputs.y=scores.", metavar="KEY=VALUE"),
    ] = None,
    no_gate: Annotated[bool, _option(_GATE, "Do not run the gate.", "--no-gate")] = False,
    profile: Annotated[
        Optional[list[str]],
        _option(_TENSORRT, "A JSON file, or NAME:MIN:OPT:MAX,... as in x:1x8:1x32:8x128."),
    ] = None,
    workspace: Annotated[Optional[str], _option(_TENSORRT, "Such as 2GiB.", metavar="SIZE")] = None,
    optimization_level: Annotated[Optional[int], _option(_TENSORRT, "From 0 to 5.")] = None,
    hardware_compatibility: Annotated[
        Optional[str], _option(_TENSORRT, "none, ampere_plus or same_compute_capability.")
    ] = None,
    tf32: Annotated[Optional[bool], _option(_TENSORRT, "Allow TF32.", "--tf32/--no-tf32")] = None,
    timing_cache: Annotated[Optional[Path], _option(_TENSORRT, "Read, then written.")] = None,
    architecture: Annotated[
        Optional[list[str]], _option(_TENSORRT, "A GPU to build for, such as sm89. Repeatable.")
    ] = None,
    max_batches: Annotated[int, _option(_LIMITS, "Files in a folder.", min=1)] = 512,
    max_batch_bytes: Annotated[str, _option(_LIMITS, "Of a file, unpacked.")] = "128MiB",
    max_tensor_elements: Annotated[int, _option(_LIMITS, "Of one array.", min=1)] = 32_000_000,
    max_graph_bytes: Annotated[str, _option(_LIMITS, "External weights aside.")] = "512MiB",
) -> None:
    """Build an engine from an ONNX model, and check it against that model."""
    from servetune.backends.options import BuildOptions
    from servetune.tuning.calibration.conform import CalibrationLimits
    from servetune.tuning.calibration.sets import CalibrationSet

    exit_on_signals()
    profiles = [found for text in profile or () for found in parse_profiles(text)]
    settings = _gate_settings(gate or [])
    options = BuildOptions(
        None if workspace is None else _size("--workspace", workspace),
        optimization_level,
        hardware_compatibility,
        tf32,
        timing_cache,
        _items(architecture),
    )
    limits = CalibrationLimits(
        max_batches,
        _size("--max-batch-bytes", max_batch_bytes),
        max_tensor_elements,
        _size("--max-graph-bytes", max_graph_bytes),
    )
    if random_data and calibration:
        raise ServeTuneError("Both --random and --calibration are given. Keep one.")
    if shapes and not (random_data or any(p and not p.is_dir() for p in (calibration, validation))):
        raise ServeTuneError(
            "--shapes cuts up one file or sizes random data, but there is neither. "
            "Leave it out: each file of a folder is a batch, and --profile shapes the engine."
        )

    def read(path: Optional[Path]) -> Optional[CalibrationSet]:
        if path is None:
            return None
        if path.is_file():
            return CalibrationSet.from_file(path, model, shapes, cast=_items(cast), limits=limits)
        return CalibrationSet.from_folder(path, model, cast=_items(cast), limits=limits)

    console = Console(stderr=True, markup=False, highlight=False)
    with console.status(""):  # On a terminal, a spinner below the steps.
        batches = CalibrationSet.from_random(model, shapes) if random_data else read(calibration)
        held_out = read(validation)
        from servetune.library.build import build_engine

        result = build_engine(
            model,
            output,
            backend=backend,
            precision=precision,
            candidate=candidate,
            calibration=batches,
            validation=held_out,
            method=method.strip().lower(),
            percentile=percentile,
            calibration_cache=calibration_cache,
            keep_float=keep_float or (),
            profiles=profiles,
            options=options,
            gate=None if no_gate else settings,
            save_onnx=save_onnx,
            save_cache=save_cache,
            limits=limits,
            threads=threads or usable_cores(),
            progress=lambda step: console.print(f"{step}..."),
        )
    typer.echo("\n".join(_summary(result)))


def _summary(result: "BuildResult") -> Iterator[str]:
    yield f"Wrote {result.path}: {result.backend}, {result.precision}, in {result.seconds:.1f} s."
    if result.candidate != result.precision:
        yield f"Candidate: {result.candidate}"
    for number, profile in enumerate(result.profiles, 1):
        ranges = (
            ":".join([name, *("x".join(map(str, shape)) for shape in shapes)])
            for name, shapes in profile.items()
            if shapes.max
        )
        yield f"Profile {number}: {','.join(ranges)}"
    yield {
        "pass": f"Gate: pass, {result.reason}.",
        "undecided": f"Gate: undecided, {result.reason}. The engine is not shown to be accurate: "
        "give more rows, or --validation.",
        "not run": f"Gate: not run, because {result.reason}. The engine's accuracy is unknown.",
    }[result.verdict]
    yield from (f"  {name} {value:.4g}" for name, value in result.figures.items())
    if result.random:
        yield "Note: calibrated on random data. Use this engine for trials of speed only."
    yield from (f"Note: {note}" for note in result.notes)


def _gate_settings(items: list[str]) -> GateSettings:
    if not all(re.fullmatch(r"(?s)\s*[^=\s][^=]*=\s*\S.*", item) for item in items):
        raise ServeTuneError(
            f"--gate has {items} but each should be KEY=VALUE, such as --gate min_cosine=0.995."
        )
    assignments = parse_assignments(f"gate.{item.removeprefix('gate.')}" for item in items)
    return parse_settings(apply_overrides({}, assignments)).gate


def _items(values: Optional[list[str]]) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",") if item.strip()]


def _size(option: str, text: str) -> int:
    try:
        return int(TypeAdapter(Bytes).validate_python(text))
    except ValidationError as error:
        fault = error.errors()[0]
        why = f": {fault['msg']}" if fault["type"] == AMBIGUOUS else ""
        raise ServeTuneError(
            f"{option} is {text!r}{why}. Give a size such as 500MB or 2GiB."
        ) from None
