"""An equivalent graph that a CPU runs faster."""

from __future__ import annotations

from pathlib import Path

from onnx import ModelProto, NodeProto, helper

from servetune.backends.onnx import graph
from servetune.backends.onnx.narrow import narrow
from servetune.backends.onnx.weights import prune


def simplify(source: Path, target: Path) -> bool:
    """False, with nothing written, if there is nothing to spare."""
    if not _simplify(graph.load_model(source, weights=False)):
        return False
    _simplify(model := graph.load_model(source))
    graph.save_model(model, target)
    return True


def _simplify(model: ModelProto) -> bool:
    return len(list(graph.all_graphs(model.graph))) == 1 and narrow(model) | _turn_keys(model)


def _turn_keys(model: ModelProto) -> bool:
    """The exporter transposes attention's keys in nine operators, by way of three axes.

    One does it, and ONNX Runtime folds that one into the product.
    """
    shapes = graph.shapes(model)
    made_by = {name: node for node in model.graph.node for name in node.output}

    def sources(node: NodeProto, *operators: str) -> list[NodeProto]:
        found = [made_by.get(name, NodeProto()) for name in node.input]
        return found if [each.op_type for each in found] == list(operators) else []

    def keys_of(node: NodeProto) -> str | None:
        if node.op_type != "Reshape" or not (outer := sources(node, "Transpose", "Concat")):
            return None
        order = [axis for attribute in outer[0].attribute for axis in attribute.ints]
        if order != [0, 2, 1] or not (inner := sources(outer[0], "Reshape")):
            return None
        keys, flat = inner[0].input[0], made_by.get(inner[0].input[1], NodeProto())
        parts = sources(outer[1], "Slice", "Slice", "Slice")
        measured = {
            tuple(size.input) for part in parts for size in [made_by.get(part.input[0], part)]
        }
        swapped = flat.op_type == "Concat" and flat.input[1:] == outer[1].input[:0:-1]
        return (
            keys if swapped and measured == {(keys,)} and len(shapes.get(keys, ())) == 4 else None
        )

    turned = [(node, keys) for node in model.graph.node if (keys := keys_of(node))]
    for node, keys in turned:
        node.CopyFrom(
            helper.make_node("Transpose", [keys], node.output, node.name, perm=[0, 1, 3, 2])
        )
    prune(model)
    return bool(turned)
