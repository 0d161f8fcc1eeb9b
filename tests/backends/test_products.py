"""ONNX Runtime's products in dynamic INT8."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from servetune.backends.onnx.session import Session
from servetune.backends.onnxruntime.by_row import convert_by_row, waits_for_weights
from servetune.backends.onnxruntime.products import in_lines, in_pairs


def product_of(matrix, lines, turned=False):
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    if turned:
        node = helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)
    x, y = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [*lines, size])]
        for name, size in (("x", len(matrix)), ("y", matrix.shape[1]))
    )
    weights = [numpy_helper.from_array(matrix.T if turned else matrix, "w")]
    graph = helper.make_graph([node], "g", x, y, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def multiply(folder, way, x, matrix, turned=False):
    onnx.save(product_of(matrix, x.shape[:-1], turned), folder / "float.onnx")
    convert_by_row(folder / "float.onnx", folder / "int8.onnx", way)
    return Session(folder / "int8.onnx", 1).run([x])[0]


def normal(seed, *shapes):
    draw = np.random.default_rng(seed)
    return [draw.normal(size=shape).astype(np.float32) for shape in shapes]


@given(
    seed=st.integers(0, 99),
    lines=st.lists(st.integers(1, 3), max_size=3),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    turned=st.booleans(),
)
def test_pairs_hold_twelve_bits_of_each_line(tmp_path_factory, seed, lines, sizes, turned):
    x, matrix, powers = normal(seed, (*lines, sizes[0]), sizes, (*lines, 1))
    x *= 1000**powers
    folder = tmp_path_factory.mktemp("pairs")
    found = multiply(folder, in_pairs, x, matrix, turned and len(lines) == 1)
    largest = np.abs(x).max(-1, keepdims=True) * np.abs(matrix).max(0)
    assert (np.abs(found - x @ matrix) < largest * sizes[0] ** 0.5 / 2**12).all()


def test_a_line_of_zeros_gives_zeros(tmp_path):
    (matrix,) = normal(0, (8, 8))
    assert not multiply(tmp_path, in_pairs, np.zeros((2, 8), np.float32), matrix).any()


@pytest.mark.parametrize("lines", [(3,), (2, 1)])
def test_a_vocabulary_has_exact_best_scores_and_no_other_worse_than_in_lines(tmp_path, lines):
    x, matrix = normal(0, (*lines, 48), (48, 9000))
    exact = x @ matrix
    paired, plain = (
        abs(multiply(tmp_path, way, x, matrix) - exact) for way in (in_pairs, in_lines)
    )
    best = np.argsort(-exact)[..., :50]
    assert np.take_along_axis(paired, best, -1).max() < plain.mean() / 10
    assert plain.mean() / 2 < paired.mean() < plain.mean()


@pytest.mark.parametrize(
    ("lines", "width", "waits"),
    [
        (["batch"], 2048, True),
        (["batch", 1], 2048, True),
        (["batch", "length"], 2048, False),
        (["batch", 197], 2048, False),
        (["batch"], 256, False),
    ],
)
def test_pairs_are_for_large_matrices_and_single_lines(lines, width, waits):
    assert waits_for_weights(product_of(np.zeros((width, width), np.float32), lines)) == waits
