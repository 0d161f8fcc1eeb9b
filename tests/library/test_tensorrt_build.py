"""Real TensorRT engines. TensorRT-RTX builds them with no GPU."""

import os

import numpy as np
import pytest
import torch

from library import toys
from servetune import BuildOptions, CalibrationSet, Profile, ServeTuneError, build_engine
from servetune.backends.graph import TensorSpec
from servetune.backends.tensorrt import build
from servetune.backends.tensorrt.library import describe, is_rtx
from servetune.tuning.onnx_profiles import fitted_profiles

pytestmark = [
    pytest.mark.usefixtures("trt"),
    pytest.mark.filterwarnings("ignore:Use Deprecated in TensorRT"),
]
ROWS = Profile().add("x", (1, 64), (8, 64), (32, 64))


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


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_the_gate_says_that_it_did_not_run(mlp, plan):
    result = build_engine(mlp, plan, calibration=CalibrationSet.from_feeds(toys.mlp_feeds(2)))
    assert (result.verdict, "no GPU" in result.reason) == ("not run", True)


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

    monkeypatch.setattr("servetune.tuning.build.build_plan", fussy)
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
    assert "pip install 'servetune[tensorrt]'" in python(code)
