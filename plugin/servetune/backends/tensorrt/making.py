"""From an order to plans: one for a user's own program, and one a profile for a worker."""

from __future__ import annotations

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from servetune.backends.interface import Order
from servetune.backends.onnx.saturation import add_guard
from servetune.backends.options import BuildOptions
from servetune.backends.tensorrt.build import build_plan, can_avoid_tf32, has_timing_cache
from servetune.backends.tensorrt.convert import convert
from servetune.backends.tensorrt.engine import LoadedEngine, plan_path, weights_path
from servetune.backends.tensorrt.library import is_rtx
from servetune.backends.tensorrt.modelopt import quantize_with_modelopt
from servetune.backends.tensorrt.sharing import share_weights
from servetune.machine import settle
from servetune.traffic.profile import Profile


def build_plans(order: Order) -> None:
    if not order.options:
        torch.cuda.set_device(order.device)
    if not order.converted.exists():
        _convert(order)
    profiles = [Profile.from_dict(profile) for profile in order.profiles]
    if order.options:
        build_plan(order.converted, order.engine, profiles, order.options)
    else:
        _build_for_worker(order, profiles)


def _convert(order: Order) -> None:
    source, target, recipe = order.source, order.converted, order.recipe
    if order.batches:
        quantize_with_modelopt(source, target, recipe.precision, order.batches)
    else:
        convert(source, target, recipe.precision, ranges=order.ranges, keep_float=recipe.keep_float)
    if recipe.quantized and not order.options:
        add_guard(target, fused=False)


def _build_for_worker(order: Order, profiles: list[Profile]) -> None:
    """TensorRT-RTX, and `tensorrt` from 10.13 on, hold the interpreter while they select any
    profile but a plan's first, which would stall requests. So each gets a plan of its own."""
    options = BuildOptions(
        # Serving shares this GPU, and TensorRT would otherwise try tactics that take all of it.
        workspace=min(max(order.memory, 2**30), torch.cuda.mem_get_info()[0] // 4),
        # TF32 keeps ten bits of each factor, which is no more than FP16 does.
        tf32=False if order.recipe.precision == "fp32" and can_avoid_tf32() else None,
        timing_cache=order.timings if has_timing_cache() else None,
    )
    source, engine = order.converted.with_suffix(".shared.onnx"), order.engine
    share_weights(order.converted, source, weights_path(engine))
    spawn = multiprocessing.get_context("spawn")
    # `tensorrt` times kernels on the GPU, where two builds would disturb each other.
    at_once = order.threads if is_rtx() else 1
    with ProcessPoolExecutor(at_once, spawn, settle, (os.getpid(),)) as pool:
        builds = [
            pool.submit(_build_alone, source, plan_path(engine, n), profile, options, order.device)
            for n, profile in enumerate(profiles)
        ]
        for build in builds:
            build.result()


def _build_alone(
    source: Path, plan: Path, profile: Profile, options: BuildOptions, device: str
) -> None:
    """Build a plan of one profile, and compile its kernels."""
    torch.cuda.set_device(device)
    build_plan(source, plan, [profile], options)
    loaded = LoadedEngine(plan)
    loaded.context(0, torch.cuda.current_stream(), specialize=True)
    loaded.save_kernels(plan.parent)
