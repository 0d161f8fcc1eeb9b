"""Joining products, and giving weights to a graph as inputs, change no answer."""

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from servetune import BuildOptions, Profile
from servetune.backends.onnx.joining import join_products
from servetune.backends.tensorrt.build import build_plan
from servetune.backends.tensorrt.convert import convert
from servetune.backends.tensorrt.sharing import share_weights
from servetune.versions import zip_equal

WIDTH = 64
X = np.random.default_rng(1).normal(size=(2, 4, WIDTH)).astype(np.float32)
HEADS = ((2, 4, -1, 4), (0, 2, 1, 3))
# A product's width, its bias, its Reshape and Transpose, and a step that the caller also gets.
products = st.tuples(
    st.sampled_from([8, 32, 32]),
    st.sampled_from(["whole", "whole", "one", None]),
    st.sampled_from([HEADS, HEADS, None, (HEADS[0], (0, 2, 3, 1)), ((4, 2, -1, 4), HEADS[1])]),
    st.sampled_from([-1, -1, -1, 0, -2]),
)


def save(path, branches, tied=False):
    """Products of one input. With `tied`, the first matrix is also read by another operator."""
    draw, nodes, constants, outputs = np.random.default_rng(0), [], {}, []
    for at, (width, bias, heads, shown) in enumerate(branches):
        steps = [("MatMul", draw.normal(size=(WIDTH, width)).astype(np.float32), {})]
        if bias:
            steps += [("Add", draw.normal(size=1 if bias == "one" else width).astype("f"), {})]
        if heads:
            steps += [("Reshape", np.array(heads[0]), {}), ("Transpose", None, {"perm": heads[1]})]
        names = ["x"]
        for operator, constant, attributes in steps:
            name, inputs = f"{operator}{at}", names[-1:]
            if constant is not None:
                constants[f"for_{name}"] = constant
                inputs.append(f"for_{name}")
            nodes.append(helper.make_node(operator, inputs, [name], **attributes))
            names.append(name)
        nodes.append(helper.make_node("Neg", names[-1:], [f"y{at}"]))
        outputs += [f"y{at}", *(names[1:][shown:][:1] if shown != -1 else [])]
    if tied:
        nodes.append(helper.make_node("Neg", ["for_MatMul0"], ["negated"]))
        outputs.append("negated")
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, X.shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


@given(branches=st.lists(products, min_size=1, max_size=4), tied=st.booleans())
def test_the_answers_are_the_same(tmp_path_factory, branches, tied):
    folder = tmp_path_factory.mktemp("sharing")
    source = save(folder / "source.onnx", branches * 2, tied)
    joined, bare, weights = (folder / name for name in ("joined.onnx", "bare.onnx", "weights"))
    share_weights(joined if join_products(source, joined) else source, bare, weights)
    stored = safetensors.numpy.load_file(weights) if weights.exists() else {}
    feed = {name: data.view(np.float32).reshape(WIDTH, -1) for name, data in stored.items()}
    found = onnxruntime.InferenceSession(bare).run(None, {"x": X} | feed)
    expected = onnxruntime.InferenceSession(source).run(None, {"x": X})
    for a, b in zip_equal(found, expected):
        np.testing.assert_allclose(a, b, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
def test_three_products_become_one_and_the_plan_holds_no_weights(tmp_path, trt, precision, request):
    if precision == "fp8":
        request.getfixturevalue("quantizing_trt")
    source = save(tmp_path / "source.onnx", [(2048, "whole", HEADS, -1)] * 3)
    joined, bare, weights, plan = (tmp_path / name for name in ("j.onnx", "b.onnx", "w", "plan"))
    assert join_products(source, joined) and not join_products(joined, bare)
    operators = [node.op_type for node in onnx.load(joined).graph.node]
    assert operators == ["MatMul", "Add", "Reshape", "Transpose", "Split", *["Neg"] * 3]
    convert(joined, source, precision, ranges={"x": (-4.0, 4.0)})
    share_weights(source, bare, weights)
    build_plan(bare, plan, [Profile({"x": [X.shape] * 3})], BuildOptions())
    if precision == "fp8":  # TensorRT quantizes a weight while it builds
        assert not weights.exists()
    else:
        assert plan.stat().st_size < weights.stat().st_size / 2
