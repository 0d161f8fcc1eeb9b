"""Simplifying a graph for the CPU changes no answer."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from servetune.backends.onnx.simplify import simplify
from servetune.versions import zip_equal

LENGTH = WIDTH = 4  # equal, so that a mistaken axis raises no error
DRAW = np.random.default_rng(0)
CONSTANTS = {
    "matrix": DRAW.normal(size=(WIDTH, WIDTH)).astype(np.float32),
    "vector": DRAW.normal(size=WIDTH).astype(np.float32),
    "once": DRAW.normal(size=(1, 1, WIDTH)).astype(np.float32),
}
# An operator, its second input (None for an earlier tensor, "" for none) and its attributes.
LINEAR, SHORTCUT, MIX = ("MatMul", "matrix", {}), ("Add", None, {}), ("Softmax", "", {"axis": 1})
STEPS = [
    *(LINEAR, LINEAR, SHORTCUT, MIX, ("Tanh", "", {}), ("MatMul", None, {})),
    *(("Mul", constant, {}) for constant in CONSTANTS),
    *(("LayerNormalization", "vector", {"axis": axis}) for axis in (-1, 1)),
]


def save(path, steps, picks, also=()):
    """A chain of `steps`, each with the number of an earlier tensor; `picks` read its end."""
    nodes, constants = [], dict(CONSTANTS)
    for at, ((operator, second, attributes), earlier) in enumerate(steps):
        inputs = [f"t{at}", f"t{earlier % (at + 1)}" if second is None else second]
        nodes.append(helper.make_node(operator, filter(None, inputs), [f"t{at + 1}"], **attributes))
    for at, (axis, index) in enumerate(picks):
        constants[f"i{at}"] = np.array(index)
        nodes.append(
            helper.make_node("Gather", [f"t{len(steps)}", f"i{at}"], [f"y{at}"], axis=axis)
        )
    shape = ["batch", LENGTH, WIDTH]
    values = [
        helper.make_tensor_value_info(f"t{at}", TensorProto.FLOAT, shape)
        for at in range(len(steps) + 1)
    ]
    outputs = [helper.make_empty_tensor_value_info(f"y{at}") for at in range(len(picks))]
    outputs += [values[1 + at % len(steps)] for at in also]
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "g", values[:1], outputs, weights, value_info=values[1:])
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


def answers(path):
    feed = {"t0": np.random.default_rng(1).normal(size=(3, LENGTH, WIDTH)).astype(np.float32)}
    return onnxruntime.InferenceSession(str(path)).run(None, feed)


@given(
    steps=st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 7)), min_size=1, max_size=7),
    axis=st.integers(0, 1),
    index=st.integers(-2, 2),
    also=st.lists(st.integers(0, 7), max_size=1),
)
def test_the_answers_are_the_same(tmp_path_factory, steps, axis, index, also):
    source = tmp_path_factory.mktemp("narrow") / "source.onnx"
    save(source, [*steps, (LINEAR, 0), (SHORTCUT, index)], [(axis, index)], also)
    narrowed = source.with_name("narrowed.onnx")
    assert simplify(source, narrowed) == narrowed.exists()
    if narrowed.exists():
        for found, expected in zip_equal(answers(narrowed), answers(source)):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


def test_the_position_is_picked_right_after_positions_last_mix(tmp_path):
    steps = [(LINEAR, 0), (MIX, 0), (LINEAR, 0), (SHORTCUT, 1)]
    save(tmp_path / "source.onnx", steps, [(1, 0)])
    assert simplify(tmp_path / "source.onnx", tmp_path / "narrowed.onnx")
    nodes = onnx.load(tmp_path / "narrowed.onnx").graph.node
    assert [node.input[0] for node in nodes if node.op_type == "Gather"] == ["t2", "t1", "t4"]


@pytest.mark.parametrize(
    ("picks", "also"), [([(1, 0)], [0]), ([(1, 0), (1, 2)], []), ([(2, 0)], [])]
)
def test_nothing_is_spared_if_every_position_may_be_read(tmp_path, picks, also):
    save(tmp_path / "source.onnx", [(LINEAR, 0)], picks, also)
    assert not simplify(tmp_path / "source.onnx", tmp_path / "narrowed.onnx")


def test_the_exporters_transposition_of_keys_becomes_one_operator(tmp_path):
    class Attention(torch.nn.Module):
        def forward(self, x):
            heads = x.unflatten(2, (2, 2)).transpose(1, 2)
            return torch.nn.functional.scaled_dot_product_attention(heads, heads.cos(), heads)

    source, simple = tmp_path / "source.onnx", tmp_path / "simple.onnx"
    options = {"input_names": ["t0"], "opset_version": 20, "dynamic_shapes": [{0: "a", 1: "b"}]}
    torch.onnx.export(Attention().eval(), (torch.ones(2, 5, WIDTH),), source, **options)
    assert simplify(source, simple)
    assert "Slice" not in {node.op_type for node in onnx.load(simple).graph.node}
    np.testing.assert_allclose(answers(simple), answers(source), atol=1e-5)
