"""Real TensorRT engines. TensorRT-RTX builds them with no GPU."""

import importlib
import importlib.metadata
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from library import toys
from servetune import BuildOptions, CalibrationSet, Profile, ServeTuneError, build_engine
from servetune.backends.cuda.runner import _bindable
from servetune.backends.interface import Order, Recipe
from servetune.backends.onnx.graph import TensorSpec
from servetune.backends.tensorrt import build, making
from servetune.backends.tensorrt.convert import convert
from servetune.backends.tensorrt.engine import plan_paths
from servetune.backends.tensorrt.library import describe, is_rtx, load_library
from servetune.library.profiles import fitted_profiles

pytestmark = [
    pytest.mark.usefixtures("trt"),
    pytest.mark.filterwarnings("ignore:Use Deprecated in TensorRT"),
]
ROWS = Profile().add("x", (1, 64), (8, 64), (32, 64))
TOML = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
PROJECT = TOML.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


@pytest.fixture
def plan(tmp_path):
    return tmp_path / "out" / "model.plan"


@pytest.fixture
def configs(monkeypatch):
    """The configurations that builds were really given."""
    seen, original = [], build._config
    monkeypatch.setattr(build, "_config", lambda *a: seen.append(original(*a)) or seen[-1])
    return seen


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "fp8"])
def test_a_multi_profile_engine(attention, plan, configs, precision, request):
    quantized = precision in ("int8", "fp8")
    if quantized:
        request.getfixturevalue("quantizing_trt")
    text, saved = CalibrationSet.from_feeds(toys.text_feeds()), plan.with_suffix(".onnx")
    result = build_engine(
        attention, plan, precision=precision, calibration=text, save_onnx=saved, gate=None
    )
    assert result.backend == "tensorrt"
    assert configs[-1].num_optimization_profiles == len(result.profiles) > 1
    assert all(any(p.fits(shapes) for p in result.profiles) for shapes, _ in text.shape_counts())
    assert plan.stat().st_size > 4 * 64 * 64
    assert ("QuantizeLinear" in toys.ops(saved)) == quantized
    assert sorted(os.listdir(plan.parent)) == ["model.onnx", "model.plan"]


def test_tensorrt_takes_the_fp16_graph_that_is_made_without_modelopt(attention, plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelopt", None)
    half, text = attention.with_name("half.onnx"), CalibrationSet.from_feeds(toys.text_feeds())
    convert(attention, half, "fp16")
    build_engine(half, plan, precision="fp32", calibration=text, gate=None)
    assert plan.stat().st_size > 2 * 64 * 64


def test_modelopts_own_placement_is_a_candidate(mlp, plan, quantizing_trt):
    data, saved = CalibrationSet.from_feeds(toys.mlp_feeds(4)), plan.with_suffix(".onnx")
    options = {"calibration": data, "save_onnx": saved, "gate": None}
    assert build_engine(mlp, plan, candidate="int8-modelopt", **options).precision == "int8"
    assert "QuantizeLinear" in toys.ops(saved) and plan.stat().st_size > 64 * 128


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_the_gate_says_that_it_did_not_run(mlp, plan):
    result = build_engine(mlp, plan, calibration=CalibrationSet.from_feeds(toys.mlp_feeds(2)))
    assert (result.verdict, "no GPU" in result.reason) == ("not run", True)


def test_int8_with_no_data_asks_for_scales(mlp, plan):
    with pytest.raises(ServeTuneError, match="nothing to take them from"):
        build_engine(mlp, plan, precision="int8")


def test_options_reach_tensorrt(mlp, plan, configs, trt):
    options = BuildOptions(2**28, 0, tf32=False)
    build_engine(mlp, plan, profiles=[ROWS], options=options)
    build_engine(mlp, plan, profiles=[ROWS])
    given, default = configs
    assert given.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 2**28
    assert (given.builder_optimization_level, default.builder_optimization_level) == (0, 3)
    assert [config.get_flag(trt.BuilderFlag.TF32) for config in configs] == [False, True]


def test_hardware_compatibility_is_applied_or_refused(mlp, plan, configs):
    options = BuildOptions(hardware_compatibility="ampere_plus")
    if is_rtx():
        with pytest.raises(ServeTuneError, match="ignores hardware compatibility"):
            build_engine(mlp, plan, profiles=[ROWS], options=options)
        return
    build_engine(mlp, plan, profiles=[ROWS], options=options)
    assert configs[0].hardware_compatibility_level.name == "AMPERE_PLUS"


def test_target_architectures(mlp, plan, configs):
    options = BuildOptions(architectures=["8.9", "sm_120"])
    if not is_rtx():
        with pytest.raises(ServeTuneError, match="only for the GPU that it runs on"):
            build_engine(mlp, plan, profiles=[ROWS], options=options)
        return
    build_engine(mlp, plan, profiles=[ROWS], options=options)
    assert [configs[0].get_compute_capability(index).name for index in (0, 1)] == ["SM89", "SM120"]


@pytest.mark.parametrize(
    "lacking", [{"architectures": ["sm10"]}, {"hardware_compatibility": "volta_plus"}]
)
def test_an_option_that_the_library_lacks_is_an_error(mlp, plan, lacking):
    with pytest.raises(ServeTuneError, match=describe()):
        build_engine(mlp, plan, profiles=[ROWS], options=BuildOptions(**lacking))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:20], lambda data: b"", lambda data: data[::-1]]
)
def test_a_damaged_timing_cache_is_replaced(mlp, plan, tmp_path, damage):
    cache = tmp_path / "timing.cache"
    options = BuildOptions(timing_cache=cache)
    build_engine(mlp, plan, profiles=[ROWS], options=options)
    good = cache.read_bytes()
    cache.write_bytes(damage(good))
    build_engine(mlp, plan, profiles=[ROWS], options=options)
    assert cache.read_bytes()[:20] == good[:20]
    assert cache.stat().st_size > 20


def test_a_failed_build_gives_the_reason_and_leaves_the_earlier_engine(tmp_path, plan):
    io = (toys.FLOAT, [2, 2])
    model = toys.save(
        tmp_path / "m.onnx", [toys.node("Det", "x", "y")], {"x": io}, {"y": (io[0], [])}
    )
    plan.parent.mkdir()
    plan.write_text("earlier")
    with pytest.raises(ServeTuneError, match=r"cannot build m\.onnx.*Det"):
        build_engine(model, plan, save_onnx=plan.with_suffix(".onnx"))
    assert (os.listdir(plan.parent), plan.read_text()) == ([plan.name], "earlier")


@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        ([], "There is no profile"),
        ([ROWS, Profile()], "Profile 2 lacks an input"),
        ([Profile().add("y", (1,), (1,), (1,))], "the model takes x"),
        ([Profile().add(0, (1, 64), (1, 64), (1, 65))], r"\(1, 65\) but.*\(\?, 64\)"),
    ],
)
def test_profiles_are_checked_against_the_model(mlp, plan, profiles, message):
    with pytest.raises(ServeTuneError, match=message):
        build_engine(mlp, plan, profiles=profiles)


def test_fitted_profiles_keep_fixed_axes_fixed():
    spec = TensorSpec("x", np.dtype(np.float32), (2, None, 64))
    profiles = fitted_profiles([({"x": (2, n, 64)}, 1) for n in (7, 19, 64)], [spec])
    assert all(spec.admits(shape) for profile in profiles for shape in profile["x"])
    assert profiles[-1]["x"].max[1] > 64


def test_profiles_lose_their_headroom_if_the_build_fails_with_it(mlp, plan, monkeypatch):
    def fussy(source, target, profiles, options):
        if any(profile["x"].max > (8, 64) for profile in profiles):
            raise ServeTuneError("too large")
        build.build_plan(source, target, profiles, options)

    monkeypatch.setattr("servetune.backends.tensorrt.making.build_plan", fussy)
    data = CalibrationSet.from_feeds(toys.mlp_feeds(2))
    result = build_engine(mlp, plan, calibration=data, gate=None)
    assert result.profiles == (Profile().add("x", *[(8, 64)] * 3),)
    assert "did not build with headroom" in result.notes[0]


def test_polygraphy_is_set_to_the_library_that_was_found(python, trt):
    code = (
        "import polygraphy.config, polygraphy.backend.trt.loader as early;"
        "from servetune.backends.tensorrt.library import is_rtx;"
        "print(is_rtx() == polygraphy.config.USE_TENSORRT_RTX, early.trt.__name__)"
    )
    assert python(code, POLYGRAPHY_USE_TENSORRT_RTX=None) == f"True {trt.__name__}"


def test_a_missing_library_says_what_to_install(python):
    code = """
import sys; sys.modules["tensorrt"] = sys.modules["tensorrt_rtx"] = None
from servetune import ServeTuneError
from servetune.backends.tensorrt.library import load_library
try: load_library()
except ServeTuneError as error: print(error)
"""
    assert "pip install 'servetune[tensorrt" in python(code)


def test_plans_do_not_carry_polygraphys_detailed_profiling(mlp, plan, configs, trt):
    build_engine(mlp, plan, profiles=[ROWS])
    assert configs[0].profiling_verbosity == trt.ProfilingVerbosity.LAYER_NAMES_ONLY


def test_scratch_memory_may_shrink_to_a_contexts_shapes(mlp, plan, trt, monkeypatch):
    """TensorRT-RTX has the feature on from the start, so what is asked for is watched."""
    if not hasattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10"):
        pytest.skip("it came with release 10.10")
    asked, real = {}, trt.IBuilderConfig.set_preview_feature

    def watched(config, feature, on):
        asked[feature.name] = on
        real(config, feature, on)

    monkeypatch.setattr(trt.IBuilderConfig, "set_preview_feature", watched)
    build_engine(mlp, plan, profiles=[ROWS])
    assert asked == {"RUNTIME_ACTIVATION_RESIZE_10_10": True}


@pytest.fixture
def background_build(mlp, tmp_path, monkeypatch):
    """Builds as a trial does, but in this process, and loads nothing on a GPU."""
    for name in ("set_device", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**32, 2**32))
    monkeypatch.setattr(making, "LoadedEngine", Mock())
    monkeypatch.setattr(making, "ProcessPoolExecutor", lambda count, *_: ThreadPoolExecutor(count))

    def run(precision, profiles):
        order = Order(
            recipe=Recipe(precision, precision),
            source=mlp,
            engine=tmp_path / "model.plan",
            converted=tmp_path / f"{precision}.onnx",
            ranges=None,
            batches=None,
            device="cuda:0",
            threads=1,
            profiles=[profile.to_dict() for profile in profiles],
            memory=2**30,
            timings=tmp_path / "timing.cache",
        )
        making.build_plans(order)
        return plan_paths(tmp_path / "model.plan")

    return run


def test_only_the_fp32_candidate_is_kept_from_tf32(background_build, configs, trt):
    for precision in ("fp32", "fp16"):
        background_build(precision, [ROWS])
    assert [config.get_flag(trt.BuilderFlag.TF32) for config in configs] == [False, True]


def test_a_library_that_insists_on_tf32_still_gives_an_fp32_candidate(
    background_build, trt, monkeypatch
):
    monkeypatch.setattr(trt.IBuilderConfig, "clear_flag", lambda *_: None)
    assert background_build("fp32", [ROWS])


@pytest.mark.parametrize("rtx", [False, True])
def test_no_worker_has_to_select_a_profile(background_build, configs, monkeypatch, rtx):
    monkeypatch.setattr(making, "is_rtx", lambda: rtx)
    plans = background_build("fp32", [Profile().add("x", *[(4, 64)] * 3), ROWS])
    assert [config.num_optimization_profiles for config in configs] == [1, 1]
    assert [path.stat().st_size < 4 * 64 * 128 for path in plans] == [True, True], "no weights"


@pytest.mark.parametrize("given", [torch.float64, torch.float32])
def test_tensorrt_is_given_aligned_dense_memory_of_its_own_dtype(given):
    tensor = torch.arange(12, dtype=given).view(3, 4).T[1:]
    bound = _bindable(tensor, torch.float32, tensor.device)
    assert bound.is_contiguous() and bound.dtype is torch.float32
    assert bound.tolist() == tensor.tolist()


@pytest.mark.parametrize(("cuda", "suffix"), [("12.8", "-cu12"), ("13.0", "-cu13"), (None, "")])
def test_the_advice_names_an_extra_for_torchs_cuda(cuda, suffix, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ServeTuneError) as error:
        load_library.__wrapped__()
    advised = re.findall(r"servetune\[(.*?)\]", str(error.value))
    assert advised == [f"tensorrt{suffix}", f"tensorrt-rtx{suffix}"]
    for extra in advised:
        assert extra in {Requirement(line).name for line in EXTRAS[extra]}


def test_the_modelopt_extra_repeats_the_bounds_of_modelopts_own():
    ours = {canonicalize_name(r.name): r.specifier for r in map(Requirement, EXTRAS["modelopt"])}
    declared = map(Requirement, importlib.metadata.requires("nvidia-modelopt"))
    theirs = {
        canonicalize_name(r.name): r.specifier
        for r in declared
        if r.marker and r.marker.evaluate({"extra": "onnx"})
    }
    shared = ours.keys() & theirs.keys() | {"onnx"}
    assert {name: ours.get(name) for name in shared} == {name: theirs[name] for name in shared}
