"""Making one candidate, in a process of its own: quantize, build, load, and run it once.

Compilers and engines can crash, or poison a CUDA context. Only a candidate that has survived
here is loaded by the builder itself.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

from servetune import backends
from servetune.backends import ONNXRUNTIME
from servetune.data import Data
from servetune.errors import ServeTuneError, discreet, one_line
from servetune.store.manifests import Route
from servetune.traffic.profile import Profile
from servetune.tuning.job.limits import settle


class Trial(Data):
    route: Route
    profiles: int
    """How many of the route's profiles to build."""
    source: Path
    converted: Path
    """The graph half-way: fused, or for TensorRT with its precision, and then reused."""
    folder: Path
    ranges: dict[str, tuple[float, float]] | None
    keep_float: tuple[str, ...]
    fused: bool
    scales: Literal["lines", "blocks"] | None
    """Set for dynamic INT8 that does not have one scale for a whole tensor."""
    calibration: Path | None
    """A folder of batches, if ModelOpt is to quantize from data and not from `ranges`."""
    timing_cache: Path
    device: str
    threads: int
    memory: int
    parent: int


def run_trial(trial: Trial) -> None:
    """Leave the engine's files in `trial.folder`. Raises ServeTuneError, saying what went wrong."""
    trial.folder.mkdir(parents=True)
    ended = subprocess.run(
        [sys.executable, "-P", "-u", "-m", __name__],
        input=trial.model_dump_json().encode(),
        check=False,
    )
    if ended.returncode < 0:
        raise ServeTuneError(f"its process died of {signal.Signals(-ended.returncode).name}")
    if ended.returncode:
        report = trial.folder / "error.txt"
        raise ServeTuneError(report.read_text() if report.exists() else "its process failed")


def _make_for_cpu(trial: Trial, engine: Path) -> None:
    import numpy as np

    from servetune.backends.onnx import graph
    from servetune.backends.onnx.quantizing import convert
    from servetune.backends.onnx.saturation import add_guard
    from servetune.backends.onnx.session import open_session
    from servetune.backends.onnxruntime.by_row import convert_by_row

    route, source = trial.route, trial.source
    if trial.fused:
        from servetune.backends.onnxruntime.fusion import fuse_attention

        fuse_attention(trial.source, source := trial.converted)
    if trial.scales:
        convert_by_row(source, engine, blocks=trial.scales == "blocks", keep_float=trial.keep_float)
    else:
        convert(source, engine, route.precision, ranges=trial.ranges, keep_float=trial.keep_float)
    if trial.ranges is not None:
        add_guard(engine, fused=True)
    inputs = graph.inputs(graph.load_model(engine, weights=False))
    session = open_session(engine, trial.threads)
    for example in route.envelope.examples():
        if route.envelope.admits(tuple(shape for shape, _ in example)):
            pairs = zip(inputs, example, strict=True)
            session.run(None, {spec.name: np.full(*filled, spec.dtype) for spec, filled in pairs})


def _make_for_gpu(trial: Trial, engine: Path) -> None:
    import torch

    from servetune.model.route import LoadedRoute

    _build_plan(trial, engine)
    loaded = LoadedRoute(
        trial.route, trial.folder, torch.device(trial.device), trial.threads, trial.memory
    )
    loaded.warm()
    loaded.runner.save_cache(trial.folder)
    loaded.close()


def _build_plan(trial: Trial, engine: Path) -> None:
    import safetensors.numpy
    import torch

    from servetune.backends.onnx.saturation import add_guard
    from servetune.backends.tensorrt.build import BuildOptions, can_avoid_tf32, has_timing_cache
    from servetune.backends.tensorrt.convert import convert
    from servetune.backends.tensorrt.engine import plan_path, weights_path
    from servetune.backends.tensorrt.library import is_rtx
    from servetune.backends.tensorrt.modelopt import quantize_with_modelopt
    from servetune.backends.tensorrt.sharing import share_weights
    from servetune.tuning.calibration.sets import CalibrationSet

    torch.cuda.set_device(trial.device)
    precision = trial.route.precision
    if not trial.converted.exists():
        if trial.calibration:
            batches = sorted(trial.calibration.iterdir())
            reader = CalibrationSet.from_feeds(map(safetensors.numpy.load_file, batches))
            quantize_with_modelopt(trial.source, trial.converted, precision, reader)
        else:
            ranges, spared = trial.ranges, trial.keep_float
            convert(trial.source, trial.converted, precision, ranges=ranges, keep_float=spared)
        if precision in ("int8", "fp8"):
            add_guard(trial.converted, fused=False)
    options = BuildOptions(
        # Serving shares this GPU, and TensorRT would otherwise try tactics that take all of it.
        workspace=min(max(trial.memory, 2**30), torch.cuda.mem_get_info()[0] // 4),
        # TF32 keeps ten bits of each factor, which is no more than FP16 does.
        tf32=False if precision == "fp32" and can_avoid_tf32() else None,
        timing_cache=trial.timing_cache if has_timing_cache() else None,
    )
    profiles = trial.route.envelope.profiles[: trial.profiles]

    # TensorRT-RTX, and `tensorrt` from 10.13 on, hold the interpreter while they select any profile
    # but a plan's first, which would stall requests. So each profile gets a plan of its own.
    source = trial.converted.with_suffix(".shared.onnx")
    share_weights(trial.converted, source, weights_path(engine))
    plans = [plan_path(engine, number) for number in range(len(profiles))]
    spawn = multiprocessing.get_context("spawn")
    # `tensorrt` times kernels on the GPU, where two builds would disturb each other.
    at_once = trial.threads if is_rtx() else 1
    with ProcessPoolExecutor(at_once, spawn, settle, (os.getpid(),)) as pool:
        builds = [
            pool.submit(_build_alone, source, plan, profile, options, trial.device)
            for plan, profile in zip(plans, profiles, strict=True)
        ]
        for build in builds:
            build.result()


def _build_alone(source: Path, plan: Path, profile: Profile, options: Any, device: str) -> None:
    """Build a plan of one profile, and compile its kernels."""
    import torch

    from servetune.backends.tensorrt.build import build_plan
    from servetune.backends.tensorrt.engine import LoadedEngine

    torch.cuda.set_device(device)
    build_plan(source, plan, [profile], options)
    loaded = LoadedEngine(plan)
    loaded.context(0, torch.cuda.current_stream(), specialize=True)
    loaded.save_kernels(plan.parent)


def main() -> None:
    trial = Trial.model_validate_json(sys.stdin.buffer.read())
    settle(trial.parent)
    make = _make_for_cpu if trial.route.backend == ONNXRUNTIME else _make_for_gpu
    try:
        make(trial, trial.folder / backends.get(trial.route.backend).engine_file)
    except Exception as error:
        with discreet() if trial.calibration else contextlib.nullcontext():
            logging.getLogger("servetune").exception("The candidate failed.")
            (trial.folder / "error.txt").write_text(one_line(error))
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
