"""Edits go back into the loaded model, and leave the rest of it as it was."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from library import toys
from library.toys import FLOAT, node
from servetune import ServeTuneError, collect_ranges
from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import editing

X = {"x": toys.rows(8)}
IO = (FLOAT, ["n", 64])


def test_a_replacement_takes_the_name_and_external_weights_stay_where_they_are(tmp_path):
    saving = {"save_as_external_data": True, "location": "weights.bin"}
    source, target = toys.mlp(tmp_path / "m.onnx", **saving), tmp_path / "edited.onnx"
    with editing(model := graph.load_model(source, weights=False)) as editor:
        editor.before = relu = editor.graph.node("hidden_node")
        floor = editor.add("Max", relu.inputs[0], editor.constant(np.float32(0)))
        editor.replace(relu.outputs[0], floor)
    graph.save_model(model, target)
    onnx.checker.check_model(target, full_check=True)
    made = [(each.op_type, *each.output) for each in model.graph.node]
    assert made == [("MatMul", "first"), ("Max", "hidden"), ("Gemm", "embedding")]
    assert graph.model_files(target, model) == [target, tmp_path / "weights.bin"]
    assert toys.error(source, target, X) == 0


def test_only_what_no_output_depends_on_is_removed(tmp_path):
    result = helper.make_tensor_value_info("inner", *IO)
    branch = helper.make_graph([node("Add", "negated used", "inner")], "branch", [], [result])
    nodes = [
        node("Neg", "x", "negated"),
        node("Add", "x unused", "dead"),
        node("If", "yes", "y", then_branch=branch, else_branch=branch),
    ]
    constants = {"used": toys.weights(0, 64), "unused": toys.weights(1, 64), "yes": np.array(True)}
    source = toys.save(tmp_path / "m.onnx", nodes, {"x": IO}, {"y": IO}, constants)
    with editing(model := graph.load_model(source)) as editor:
        assert editor.has_branches()
    graph.save_model(model, target := tmp_path / "edited.onnx")
    assert [each.name for each in model.graph.node] == ["negated_node", "y_node"]
    assert [tensor.name for tensor in model.graph.initializer] == ["used", "yes"]
    assert toys.error(source, target, X) == 0
    assert collect_ranges(source, [X]).keys() == {"x", "negated", "dead", "y"}


def test_a_graph_that_gives_a_tensor_twice_is_refused(tmp_path):
    nodes = [node("Neg", "x", "y"), node("Abs", "x", "y")]
    with pytest.raises(ServeTuneError, match=r"cannot be read.*Export it again"):
        collect_ranges(toys.save(tmp_path / "m.onnx", nodes, {"x": IO}, {"y": IO}), [X])


def test_a_scalar_has_a_range_and_an_empty_tensor_has_none(tmp_path):
    nodes = [
        node("ReduceMax", "x", "top", keepdims=0),
        node("Slice", "x zero zero", "empty"),
        node("Cast", "top", "y", to=TensorProto.DOUBLE),
    ]
    outputs = {"y": (TensorProto.DOUBLE, []), "empty": (FLOAT, [0, 64])}
    source = toys.save(tmp_path / "m.onnx", nodes, {"x": IO}, outputs, {"zero": np.array([0])})
    low, high = X["x"].min(), X["x"].max()
    assert collect_ranges(source, [X]) == {"x": (low, high), "top": (high, high), "y": (high, high)}
