"""`build_engine` on the CPU: the gate, and what a failure leaves behind."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from library import toys
from library.toys import FLOAT, node
from servetune import (
    BuildOptions,
    CalibrationSet,
    GateSettings,
    ServeTuneError,
    build_engine,
    read_calibration_cache,
    write_calibration_cache,
)
from servetune.backends.onnx import graph
from servetune.library.given import Batches, FloatModel, Unguarded
from support import zoo
from support.rig import only, timed


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "engine.onnx"


def batches(count=50, seed=0):
    return CalibrationSet.from_feeds(toys.mlp_feeds(count, seed=seed))


def test_an_accurate_engine_passes_on_held_out_rows(mlp, out):
    before, steps = mlp.read_bytes(), []
    result = build_engine(mlp, out, precision="int8", calibration=batches(), progress=steps.append)
    assert (result.backend, result.verdict, result.random) == ("onnxruntime", "pass", False)
    calibrated = int(steps[1].split()[2])
    assert f"on {400 - calibrated} held-out rows" in result.reason
    assert result.figures["embedding.cosine"] > 0.999
    assert os.listdir(out.parent) == [out.name]
    assert mlp.read_bytes() == before


@pytest.mark.parametrize("method", ["max", "entropy", "percentile"])
def test_every_method_on_text_of_mixed_lengths(attention, out, method):
    text = CalibrationSet.from_feeds(toys.text_feeds(repeats=10, size=8))
    result = build_engine(attention, out, precision="int8", calibration=text, method=method)
    assert result.verdict == "pass"


def test_few_rows_all_calibrate_and_leave_the_gate_undecided(mlp, out):
    result = build_engine(mlp, out, precision="int8", calibration=batches(10))
    assert (result.verdict, out.exists()) == ("undecided", True)
    assert "calibration saw all 80 rows" in result.reason


def test_validation_rows_count_only_if_calibration_never_saw_them(mlp, out):
    def verdict(seed):
        sets = {"calibration": batches(10), "validation": batches(10, seed)}
        return build_engine(mlp, out, precision="int8", **sets).verdict

    assert (verdict(seed=0), verdict(seed=1)) == ("undecided", "pass")


def test_repeats_of_a_row_count_once(mlp, out):
    repeated = CalibrationSet.from_feeds(toys.mlp_feeds(1) * 200)
    assert (
        "only 8 held-out rows"
        in build_engine(mlp, out, precision="int8", validation=repeated).reason
    )


def test_a_refusal_leaves_earlier_outputs_untouched(mlp, out, tmp_path):
    out.parent.mkdir()
    out.write_text("earlier")
    write_calibration_cache(tmp_path / "wrong.cache", {"x": 100.0, "hidden": 100.0})
    with pytest.raises(ServeTuneError, match=r"gate refuses.*cosine"):
        build_engine(
            mlp,
            out,
            precision="int8",
            calibration_cache=tmp_path / "wrong.cache",
            validation=batches(),
            save_onnx=out.with_name("saved.onnx"),
            save_cache=out.with_name("saved.cache"),
        )
    assert os.listdir(out.parent) == [out.name]
    assert out.read_text() == "earlier"


@pytest.mark.parametrize(
    "strict",
    [{"gate": GateSettings(min_cosine=0.9999999)}, {"metric": lambda original, candidate: 1.0}],
)
def test_the_gate_takes_limits_and_a_metric(mlp, out, strict):
    with pytest.raises(ServeTuneError, match="gate refuses"):
        build_engine(mlp, out, precision="int8", calibration=batches(), **strict)


@pytest.mark.parametrize(("layer", "as_values"), [("model.classifier", False), ("dense", True)])
def test_an_unnamed_output_of_a_classifier_layer_is_class_scores(tmp_path, out, layer, as_values):
    nodes = [node("Gemm", f"x {layer}.weight", "linear_7", transB=1)]
    io = {"x": (FLOAT, ["n", 64])}, {"linear_7": (FLOAT, ["n", 3])}
    model = toys.save(tmp_path / "m.onnx", nodes, *io, {f"{layer}.weight": toys.rows(3)})
    figures = build_engine(model, out, validation=batches()).figures
    assert "linear_7.agreement" in figures
    assert ("linear_7.error" in figures) == as_values


def test_an_output_without_rows_is_gated_by_the_batch(tmp_path, out):
    nodes = [node("MatMul", "x w", "y"), node("ReduceL2", "y", "size", keepdims=0)]
    io = {"x": (FLOAT, ["n", 64])}, {"size": (FLOAT, [])}
    model = toys.save(tmp_path / "m.onnx", nodes, *io, {"w": toys.weights(0, 64, 64)})
    assert "on 50 held-out rows" in build_engine(model, out, validation=batches()).reason


def test_an_output_as_long_as_the_first_batches_is_not_taken_for_rows(tmp_path, out):
    nodes = [node("MatMul", "x w", "y"), node("Einsum", "y", "total", equation="ij->j")]
    io = {"x": (FLOAT, ["n", 64])}, {"total": (FLOAT, [64])}
    model = toys.save(tmp_path / "m.onnx", nodes, *io, {"w": toys.weights(0, 64, 64)})
    data = CalibrationSet.from_feeds([*toys.mlp_feeds(3, 64), *toys.mlp_feeds(1, 80, seed=9)])
    assert "on 4 held-out rows" in build_engine(model, out, validation=data).reason


def test_nan_on_a_batch_that_only_calibrates_refuses_the_engine(mlp, out, monkeypatch):
    feeds, run = toys.mlp_feeds(400, 1), Unguarded.__call__
    feeds[0]["x"][0, 0] = -9

    def faulty(engine, inputs):
        return [t * np.nan if inputs[0].min() == -9 else t for t in run(engine, inputs)]

    monkeypatch.setattr(Unguarded, "__call__", faulty)
    with pytest.raises(ServeTuneError, match=r"gate refuses.*NaN"):
        build_engine(mlp, out, precision="int8", calibration=CalibrationSet.from_feeds(feeds))


@pytest.mark.parametrize("kind", [TensorProto.BFLOAT16, TensorProto.STRING])
def test_an_input_that_the_gate_cannot_hold_is_built_without_it(tmp_path, out, kind):
    io = {"x": (FLOAT, ["n", 64]), "odd": (kind, [1])}, {"y": (FLOAT, ["n", 64])}
    weights = {"w": toys.weights(0, 64, 64)}
    model = toys.save(tmp_path / "m.onnx", [node("MatMul", "x w", "y")], *io, weights)
    odd = np.array(["a" if kind == TensorProto.STRING else 1], tensor_dtype_to_np_dtype(kind))
    data = CalibrationSet.from_feeds([{"x": toys.rows(8), "odd": odd}])
    with pytest.raises(ServeTuneError, match="--no-gate"):
        build_engine(model, out, validation=data)
    assert build_engine(model, out, validation=data, gate=None).verdict == "not run"


def test_nan_infinity_and_1e30_among_the_batches(mlp, out):
    feeds = toys.mlp_feeds(50)
    for feed, value in zip(feeds, (np.nan, np.inf, 1e30)):
        feed["x"][0, 0] = value
    result = build_engine(mlp, out, precision="int8", calibration=CalibrationSet.from_feeds(feeds))
    assert result.verdict == "pass"
    assert result.notes[0].startswith("3 of 50 calibration batches were left out")


@pytest.mark.parametrize("batch", ["batch", 8])
@pytest.mark.parametrize("row", range(3))
def test_the_largest_value_is_never_held_out(tmp_path, out, batch, row):
    model, feeds = toys.mlp(tmp_path / "m.onnx", batch), toys.mlp_feeds(50)
    feeds[0]["x"][row, 0] = -9
    data, cache = CalibrationSet.from_feeds(feeds), tmp_path / "cache"
    result = build_engine(model, out, precision="int8", calibration=data, save_cache=cache)
    assert result.verdict == "pass"
    assert read_calibration_cache(cache)["x"] == pytest.approx(9 / 127)


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(st.integers(1, 60), st.integers(1, 9), st.booleans())
def test_calibration_gets_exactly_the_rows_that_count_as_seen(tmp_path_factory, count, size, fixed):
    model = FloatModel(toys.mlp(tmp_path_factory.mktemp("m") / "m.onnx"), torch.device("cpu"), 1)
    given = Batches(
        model, CalibrationSet.from_feeds(toys.mlp_feeds(count, size) * 2), GateSettings()
    )
    used, seen = given.divide(fixed), given.calibrated
    assert {row for feed in used for row in given.hashes([torch.from_numpy(feed["x"])])} == seen
    assert not fixed or {len(feed["x"]) for feed in used} == {size}
    assert count * size - len(seen) == 0 or count * size - len(seen) >= 32


@pytest.mark.parametrize(
    ("candidate", "operator"),
    [
        ("int8-smoothed", "MatMulIntegerToFloat"),
        ("int8-blocks", "MatMulNBits"),
        ("int8-paired", "Round"),
        ("INT8-Dynamic", "MatMulInteger"),
        ("int8-static", "QuantizeLinear"),
    ],
)
def test_the_builders_candidates_are_built_by_name(attention, out, candidate, operator):
    text = CalibrationSet.from_feeds(toys.text_feeds(repeats=10, size=8))
    gate = GateSettings(min_neighbours=0.9)
    result = build_engine(attention, out, candidate=candidate, calibration=text, gate=gate)
    assert (result.candidate, result.precision) == (candidate.lower(), "int8")
    assert result.verdict == "pass" and operator in toys.ops(out)
    assert graph.outputs(graph.load_model(out)) == graph.outputs(graph.load_model(attention))


def exported(name, path):
    """A model of the zoo, with calls of its own kind."""
    module, draw = zoo.make(name, 0), torch.Generator().manual_seed(0)
    calls = [zoo.kind(name).call(draw) for _ in range(400)]
    torch.onnx.export(module, calls[0][0], path, kwargs=calls[0][1], verbose=False)
    return CalibrationSet.from_samples(calls, path)


def test_a_convolutional_model_is_balanced(tmp_path, out):
    data = exported("Image", model := tmp_path / "image.onnx")
    result = build_engine(model, out, candidate="int8-balanced", calibration=data, gate=None)
    weights = [tensor.name for tensor in graph.load_model(out).graph.initializer]
    assert result.candidate == "int8-balanced" and any("balanced" in name for name in weights)


def test_auto_races_the_candidates_and_writes_the_builders_choice(mlp, out, monkeypatch):
    timed(monkeypatch, original=9, fp32=8, int8_smoothed=2, int8_static=3)
    gate, steps = GateSettings(min_neighbours=0.9), []
    options = {"calibration": batches(), "gate": gate, "progress": steps.append}
    result = build_engine(mlp, out, candidate="auto", **options)
    assert (result.candidate, result.verdict) == ("int8-smoothed", "pass")
    assert "MatMulIntegerToFloat" in toys.ops(out) and os.listdir(out.parent) == [out.name]
    assert sum(step.startswith("racing") for step in steps) == 3


def test_auto_writes_nothing_if_nothing_is_faster(mlp, out, monkeypatch):
    only(monkeypatch, "fp32")
    timed(monkeypatch, original=9, fp32=9)
    with pytest.raises(ServeTuneError, match="No candidate was both accurate and faster"):
        build_engine(mlp, out, candidate="auto", calibration=batches())
    assert not list(out.parent.glob("*"))


def test_quantizing_from_a_cache_needs_no_data(mlp, out, tmp_path):
    cache = tmp_path / "scales.cache"
    build_engine(mlp, out, precision="int8", calibration=batches(), save_cache=cache)
    result = build_engine(mlp, out, precision="int8", calibration_cache=cache)
    assert (result.verdict, "no calibration or validation data" in result.reason) == (
        "not run",
        True,
    )
    assert toys.ops(out)["QuantizeLinear"] == 2
    assert toys.error(mlp, out, {"x": toys.rows(8)}) < 0.04


def test_random_data_is_marked_and_never_passes_the_gate(mlp, out):
    data = CalibrationSet.from_random(mlp, "x:64x64")
    result = build_engine(mlp, out, precision="int8", calibration=data)
    assert (result.random, result.verdict) == (True, "not run")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: path.write_bytes(b""), "not a valid ONNX model"),
        (lambda path: path.write_text("version https://git-lfs"), "not a valid ONNX model"),
        (lambda path: path.write_bytes(path.read_bytes()[:99]), "not a valid ONNX model"),
        (lambda path: path.with_name("w.bin").unlink(), "w.bin, which is missing"),
        (lambda path: path.with_name("w.bin").write_bytes(b"short"), "not a valid ONNX model"),
    ],
)
def test_a_missing_or_broken_model(tmp_path, out, damage, message):
    model = toys.mlp(tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    damage(model)
    with pytest.raises(ServeTuneError, match=message):
        build_engine(model, out)
    assert not list(out.parent.glob("*"))


def test_no_output_may_replace_an_input_or_another_output(tmp_path, out):
    model = toys.mlp(tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "link.onnx").symlink_to(model)
    for saved in (model, tmp_path / "link.onnx", tmp_path / "w.bin", out):
        with pytest.raises(ServeTuneError, match="an input or another output"):
            build_engine(model, out, save_onnx=saved)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "fp8"}, "one of fp32, int8"),
        ({"candidate": "int8-smooth"}, "Did you mean int8-smoothed"),
        ({"candidate": "int8-smoothed"}, "needs calibration data"),
        ({"candidate": "int8-static", "precision": "int8"}, "Keep one"),
        ({"candidate": "auto"}, "cannot gate them"),
        ({"candidate": "int8-balanced", "save_cache": "c"}, "int8-balanced has no scales"),
        ({"backend": "onnx"}, "Did you mean onnxruntime"),
        ({"options": BuildOptions(optimization_level=0)}, "optimization_level is TensorRT's"),
        ({"options": BuildOptions(tf32=False)}, "tf32 is TensorRT's"),
        ({"calibration_cache": "scales.cache"}, "fp32 has no scales"),
        ({"precision": "int8", "save_cache": "scales.cache"}, "nothing to take them from"),
        ({"validation": CalibrationSet.from_feeds([{"y": np.ones(1)}])}, "model takes x"),
    ],
)
def test_a_request_that_cannot_be_met_is_an_error(mlp, out, arguments, message):
    with pytest.raises(ServeTuneError, match=message):
        build_engine(mlp, out, **arguments)
