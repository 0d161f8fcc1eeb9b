"""The graphs that each backend writes, run in ONNX Runtime on the CPU."""

import contextlib
import os
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from library import toys
from library.toys import FLOAT, node
from servetune import CalibrationSet, ServeTuneError, backends, build_engine, collect_ranges
from servetune.backends.onnx import graph, session
from servetune.backends.onnx import quantizing as onnxruntime
from servetune.backends.onnx.session import Session
from servetune.backends.tensorrt import convert as tensorrt
from servetune.backends.tensorrt.library import is_rtx
from servetune.tuning.calibration.cache import ranges_from_scales, scales_from_ranges

TOLERANCE = {"fp32": 1e-6, "fp16": 3e-3, "int8": 0.04, "fp8": 0.08}
X = {"x": toys.rows(8)}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.onnx"


def test_weighted_nodes_leave_out_products_of_activations(attention):
    names = [n.name for n in graph.weighted_nodes(graph.load_model(attention))]
    assert names == ["q_node", "k_node", "v_node", "mixed_node"]


@pytest.mark.parametrize("static", [False, True])
def test_cpu_int8_runs_integer_kernels_for_weighted_products_only(attention, out, static):
    ranges = collect_ranges(attention, toys.text_feeds()) if static else None
    onnxruntime.convert(attention, out, "int8", ranges=ranges)
    kernels = toys.kernels(out)
    assert kernels["MatMulIntegerToFloat"] + kernels["DynamicQuantizeMatMul"] == 4
    assert kernels["DequantizeLinear"] == 0, "the residual stream is never rounded"
    assert ("QuantizeLinear" in kernels) == static
    # Where sums would saturate, the weights have 7 bits, and so steps of twice the size.
    limit = 0.02 if onnxruntime.saturates() else 0.01
    assert toys.error(attention, out, toys.text_feed(30)) < limit


def test_cpu_int8_leaves_a_tied_embedding_in_float(tmp_path, out):
    nodes = [node("Gather", "w ids", "x"), node("MatMul", "x w", "y")]
    io = {"ids": (toys.INT64, ["n"])}, {"y": (FLOAT, ["n", 64])}
    model = toys.save(tmp_path / "m.onnx", nodes, *io, {"w": toys.weights(0, 64, 64)})
    onnxruntime.convert(model, out, "int8", ranges=collect_ranges(model, [{"ids": np.arange(9)}]))
    assert toys.kernels(out).keys() == {"Gather", "QuantizeLinear", "MatMulIntegerToFloat"}


@pytest.mark.parametrize("from_cache", [False, True])
def test_cpu_convolutions_are_fully_fused(tmp_path, out, from_cache):
    model = toys.resnet(tmp_path / "resnet.onnx")
    ranges = collect_ranges(model, toys.image_feeds())
    if from_cache:
        fused_away = ("stem", "conv1", "sum")
        scales = {k: v for k, v in scales_from_ranges(ranges).items() if k not in fused_away}
        ranges = ranges_from_scales(scales)
    onnxruntime.convert(model, out, "int8", ranges=ranges)
    kernels = toys.kernels(out)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"]) == (3, 1)
    assert not {"Conv", "Add", "Relu", "Clip"} & kernels.keys()
    assert toys.error(model, out, toys.image_feeds()[0]) < 0.03


@pytest.mark.parametrize("static", [False, True])
def test_a_cpu_that_saturates_gets_seven_bit_weights(mlp, out, monkeypatch, static):
    monkeypatch.setattr(onnxruntime, "saturates", lambda: True)
    onnxruntime.convert(mlp, out, "int8", ranges=collect_ranges(mlp, [X]) if static else None)
    stored = [numpy_helper.to_array(tensor) for tensor in onnx.load(out).graph.initializer]
    assert {np.abs(w).max() for w in stored if w.dtype == np.int8 and w.ndim == 2} == {64}


@pytest.mark.parametrize("static", [False, True])
def test_eight_bit_weights_from_another_cpu_do_not_overflow_in_a_worker(out, monkeypatch, static):
    io = {"x": (FLOAT, ["n", 64])}, {"y": (FLOAT, ["n", 64])}
    weights, feed = {"w": np.ones((64, 64), np.float32)}, {"x": np.ones((4, 64), np.float32)}
    model = toys.save(out.parent.parent / "m.onnx", [node("MatMul", "x w", "y")], *io, weights)
    monkeypatch.setattr(onnxruntime, "saturates", lambda: False)
    onnxruntime.convert(
        model, out, "int8", ranges=collect_ranges(model, [feed]) if static else None
    )
    np.testing.assert_allclose(Session(out, 1).run([feed["x"]])[0], 64, rtol=0.02)


@pytest.mark.parametrize(
    ("backend", "static"), [(onnxruntime, False), (onnxruntime, True), (tensorrt, True)]
)
class TestEveryQuantizer:
    @pytest.fixture
    def quantize(self, backend, static, out, request):
        if backend is tensorrt:
            request.getfixturevalue("modelopt")

        def run(model, **arguments):
            ranges = collect_ranges(model, [X]) if static else None
            backend.convert(model, out, "int8", ranges=ranges, **arguments)
            return toys.error(model, out, X, optimize=backend is onnxruntime)

        return run

    def test_keep_float(self, mlp, quantize):
        both = quantize(mlp)
        assert quantize(mlp, keep_float=["first_node"]) < both
        assert quantize(mlp, keep_float=["embedding_node"]) < both < TOLERANCE["int8"]
        with pytest.raises(ServeTuneError, match="no such node"):
            quantize(mlp, keep_float=["first"])
        with pytest.raises(ServeTuneError, match="Nothing in the model"):
            quantize(mlp, keep_float=["first_node", "embedding_node"])

    def test_a_weight_that_is_shared_and_transposed(self, tmp_path, quantize):
        nodes = [
            node("Gemm", "x w", "a", transB=1),
            node("Gemm", "a w", "b", transB=1),
            node("MatMul", "b w", "c"),
            node("Transpose", "w", "wt"),
            node("MatMul", "c wt", "y"),
        ]
        io, w = (FLOAT, ["n", 64]), {"w": toys.weights(0, 64, 64)}
        model = toys.save(tmp_path / "m.onnx", nodes, {"x": io}, {"y": io}, w)
        assert 0 < quantize(model) < TOLERANCE["int8"]

    def test_an_older_opset(self, tmp_path, quantize):
        assert 0 < quantize(toys.mlp(tmp_path / "m.onnx", opset=13)) < TOLERANCE["int8"]

    def test_external_weights_are_read_and_left_unchanged(self, tmp_path, out, quantize):
        model = toys.mlp(tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
        before = {file: file.read_bytes() for file in tmp_path.glob("*.*")}
        assert quantize(model) < TOLERANCE["int8"]
        assert {file: file.read_bytes() for file in tmp_path.glob("*.*")} == before
        assert os.listdir(out.parent) == [out.name]

    def test_a_quantized_model_is_not_quantized_again(self, mlp, out, quantize):
        quantize(mlp)
        with pytest.raises(ServeTuneError, match="already quantized"):
            onnxruntime.convert(out, out.with_name("again.onnx"), "int8")


@pytest.mark.usefixtures("modelopt")
class TestTensorRT:
    @pytest.mark.parametrize("precision", TOLERANCE)
    @pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
    def test_masks_survive_every_precision(self, tmp_path, out, precision, masked):
        model = toys.attention(tmp_path / "m.onnx", masked)
        tensorrt.convert(model, out, precision, ranges=collect_ranges(model, toys.text_feeds()))
        assert toys.error(model, out, toys.text_feed(30), optimize=False) < TOLERANCE[precision]
        quantized = {"tokens", "context"} if precision in ("int8", "fp8") else set()
        assert toys.activation_scales(out).keys() == quantized

    def test_bf16_keeps_its_mask_finite_and_its_interface(self, tmp_path, out):
        model = toys.attention(tmp_path / "m.onnx", np.finfo(np.float32).min)
        tensorrt.convert(model, out, "bf16")
        onnx.checker.check_model(out, full_check=True)
        before, after = graph.load_model(model), graph.load_model(out)
        stored = [t for t in after.graph.initializer if t.data_type in graph.FLOATS]
        assert {tensor.data_type for tensor in stored} == {TensorProto.BFLOAT16}
        assert all(np.isfinite(numpy_helper.to_array(tensor)).all() for tensor in stored)
        assert graph.inputs(after) == graph.inputs(before)
        assert graph.outputs(after) == graph.outputs(before)

    @pytest.mark.parametrize(
        ("precision", "kind", "largest"),
        [("int8", TensorProto.INT8, 127), ("fp8", TensorProto.FLOAT8E4M3FN, 24)],
    )
    def test_scales_come_from_the_ranges(self, mlp, out, precision, kind, largest):
        tensorrt.convert(mlp, out, precision, ranges={"x": (-8.0, 2.0), "hidden": (0.0, 0.0)})
        onnx.checker.check_model(out, full_check=True)
        expected = {"x": 8 / largest, "hidden": 2**-14}
        assert toys.activation_scales(out) == pytest.approx(expected, rel=1e-3)
        types = {tensor.data_type for tensor in onnx.load(out).graph.initializer}
        wide = precision == "int8" and is_rtx()
        assert types == {kind, TensorProto.FLOAT if wide else TensorProto.FLOAT16}

    @pytest.mark.parametrize("precision", ["int8", "fp8"])
    def test_convolutions_and_their_shortcuts_are_quantized(self, tmp_path, out, precision):
        model = toys.resnet(tmp_path / "resnet.onnx")
        tensorrt.convert(model, out, precision, ranges=collect_ranges(model, toys.image_feeds()))
        assert toys.activation_scales(out).keys() == {"image", "block_in", "clipped", "flat"}
        (add,) = (n for n in onnx.load(out).graph.node if n.op_type == "Add")
        assert list(add.input) == ["conv2", "block_in_dequantized"]
        assert toys.error(model, out, toys.image_feeds()[0], optimize=False) < TOLERANCE[precision]

    @pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
    def test_a_model_that_is_already_fp16(self, tmp_path, out, precision):
        model = toys.mlp(tmp_path / "m.onnx", dtype=np.float16)
        feed = {"x": toys.rows(8, dtype=np.float16)}
        tensorrt.convert(model, out, precision, ranges=collect_ranges(model, [feed]))
        assert toys.error(model, out, feed, optimize=False) < TOLERANCE[precision]

    def test_nodes_that_would_overflow_fp16_stay_in_fp32(self, mlp, out):
        feed = {"x": toys.rows(8) * 1e5}
        tensorrt.convert(mlp, out, "fp16", ranges=collect_ranges(mlp, [feed]))
        assert toys.error(mlp, out, feed, optimize=False) < TOLERANCE["fp16"]

    def test_keep_float_means_fp32_in_an_fp16_graph(self, mlp, out):
        tensorrt.convert(mlp, out, "fp16", keep_float=["first_node"])
        types = sorted(tensor.data_type for tensor in onnx.load(out).graph.initializer)
        assert types == [FLOAT, TensorProto.FLOAT16, TensorProto.FLOAT16]


class TestTensorRTWithoutModelOpt:
    @pytest.fixture(autouse=True)
    def without(self, monkeypatch):
        for name in ("modelopt", "modelopt.onnx.autocast", "modelopt.onnx.autocast.convert"):
            monkeypatch.setitem(sys.modules, name, None)

    @pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
    def test_fp16_keeps_masks_and_the_interface(self, tmp_path, out, masked):
        model = toys.attention(tmp_path / "m.onnx", masked)
        tensorrt.convert(model, out, "fp16", ranges=collect_ranges(model, toys.text_feeds()))
        onnx.checker.check_model(out, full_check=True)
        assert 0 < toys.error(model, out, toys.text_feed(30), optimize=False) < TOLERANCE["fp16"]
        before, after = graph.load_model(model), graph.load_model(out)
        assert graph.inputs(after) == graph.inputs(before)
        assert graph.outputs(after) == graph.outputs(before)
        matrices = {t.data_type for t in after.graph.initializer if len(t.dims) == 2}
        assert matrices == {TensorProto.FLOAT16}

    def test_nodes_that_would_overflow_fp16_stay_in_fp32(self, mlp, out):
        feed = {"x": toys.rows(8) * 1e5}
        tensorrt.convert(mlp, out, "fp16", ranges=collect_ranges(mlp, [feed]))
        assert toys.error(mlp, out, feed, optimize=False) < TOLERANCE["fp16"]

    def test_the_other_precisions_say_what_they_need(self, mlp, out, monkeypatch):
        with pytest.raises(ServeTuneError, match=r"bf16, int8 and fp8 need it.*\[modelopt\]"):
            tensorrt.convert(mlp, out, "bf16")
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (9, 0))
        recipes = backends.get("tensorrt").candidates(SimpleNamespace(device="cuda"), ())
        assert [recipe.label for recipe in recipes if not recipe.impossible] == ["fp16", "fp32"]
        assert all("ModelOpt" in recipe.impossible for recipe in recipes if recipe.impossible)


def test_weights_go_to_a_data_file_only_near_the_limit(mlp, out, monkeypatch):
    monkeypatch.setattr(graph, "INLINE_LIMIT", 1000)
    build_engine(mlp, out)
    assert sorted(os.listdir(out.parent)) == ["model.onnx", "model.onnx.data"]
    assert toys.error(mlp, out, X) == 0


@pytest.mark.skipif(not os.environ.get("SERVETUNE_TEST_LARGE"), reason="set SERVETUNE_TEST_LARGE=1")
@pytest.mark.usefixtures("modelopt")
def test_a_model_over_2_gb(tmp_path, out):
    table = np.tile(toys.rows(1000), (4300, 1))
    nodes = [
        node("Gather", "first ids", "a"),
        node("Gather", "second ids", "b"),
        node("Add", "a b", "x"),
        node("MatMul", "x w", "embedding"),
    ]
    model = toys.save(
        tmp_path / "large.onnx",
        nodes,
        {"ids": (toys.INT64, ["n"])},
        {"embedding": (FLOAT, ["n", 64])},
        {"w": toys.weights(0, 64, 64)},
    )
    loaded = onnx.load(model)
    for name in ("first", "second"):
        loaded.graph.initializer.append(numpy_helper.from_array(table, name))
    onnx.save(loaded, model, save_as_external_data=True, location="large.bin")
    del loaded, table
    assert (tmp_path / "large.bin").stat().st_size > 2**31

    batches = CalibrationSet.from_arrays(np.arange(400) * 10_001, model, "ids:50")
    assert build_engine(model, out, precision="int8", calibration=batches).verdict == "pass"
    assert graph.data_file(out).stat().st_size > 2**31
    tensorrt.convert(model, out, "int8", ranges=collect_ranges(model, batches))
    assert toys.error(model, out, batches[0], optimize=False) < TOLERANCE["int8"]


@pytest.mark.parametrize("overflows", [False, True])
def test_a_session_takes_the_slow_exact_kernels_only_where_the_usual_ones_overflow(
    monkeypatch, overflows
):
    monkeypatch.setattr(session, "saturates", lambda: overflows)
    monkeypatch.setattr(session.onnxruntime, "InferenceSession", lambda _, options, __: options)
    options = session.open_session("model.onnx", 1)
    with contextlib.nullcontext() if overflows else pytest.raises(RuntimeError):
        assert options.get_session_config_entry("session.x64quantprecision") == "1"
