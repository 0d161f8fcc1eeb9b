"""Computing only the position that is read.

A classifier reads one position of its last layer: `hidden[:, 0]`. After that layer's attention,
every position is computed by itself, so the others need not be.
"""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from servetune.backends.onnx import graph

_ELEMENTWISE = frozenset(
    {"Add", "Cast", "Div", "Erf", "Gelu", "Identity", "Mul", "Relu", "Sigmoid", "Sub", "Tanh"}
)


def narrow(model: ModelProto) -> bool:
    """Change a graph that has no branches or loops. False if there is nothing to spare."""
    main = model.graph
    indices = {t.name: t for t in main.initializer if not t.dims and not t.external_data}
    picks = [node for node in main.node if node.op_type == "Gather" and node.input[1] in indices]
    spared, shapes = False, graph.shapes(model)
    for pick in picks:
        axis = graph.integer(pick, "axis")
        if axis not in (0, 1) or len(shapes.get(pick.input[0], ())) != 3:
            continue
        region = _region(model, pick, axis, shapes)
        if any(node.op_type == "MatMul" for node in region):
            index = int(numpy_helper.to_array(indices[pick.input[1]]))
            _move(model, pick, index, axis, region, shapes)
            spared, shapes = True, graph.shapes(model)
    return spared


def _region(model: ModelProto, pick: NodeProto, axis: int, shapes: graph.Dims) -> list[NodeProto]:
    """The nodes that treat each position by itself, and whose results reach only `pick`."""
    length = shapes[pick.input[0]][axis]

    def has_positions(name: str) -> bool:
        shape = shapes.get(name, [])
        return len(shape) == 3 and shape[axis] == length != 0

    def is_by_position(node: NodeProto) -> bool:
        ranks = [len(shapes[name]) if name in shapes else None for name in node.input]
        if node.op_type == "MatMul":
            return has_positions(node.input[0]) and ranks[1] == 2
        last = graph.integer(node, "axis", -1) in (-1, 2)
        known = node.op_type in _ELEMENTWISE or (node.op_type == "LayerNormalization" and last)
        pairs = zip(node.input, ranks, strict=True)
        return known and all(has_positions(name) or rank in (0, 1) for name, rank in pairs)

    readers = graph.readers(model)
    region = {pick.name: pick}
    for node in reversed(model.graph.node):
        made = node.output[0]
        read_by = {reader.name for reader in readers[made]}
        alone = len(node.output) == 1 and read_by and read_by <= region.keys()
        if alone and not node.domain and has_positions(made) and is_by_position(node):
            region[node.name] = node
    return list(region.values())[1:]


def _move(
    model: ModelProto,
    pick: NodeProto,
    index: int,
    axis: int,
    region: list[NodeProto],
    shapes: graph.Dims,
) -> None:
    """Pick the position where tensors enter the region, as an axis of length 1."""
    main, inside = model.graph, {node.output[0] for node in region}
    position, pick.input[1] = f"{pick.output[0]}_position", f"{pick.output[0]}_first"
    for name, value in ((position, [index]), (pick.input[1], 0)):
        main.initializer.append(numpy_helper.from_array(np.array(value, np.int64), name))
    entries = {}
    for node in region:
        for place, name in enumerate(node.input):
            if name not in inside and len(shapes[name]) == 3:
                node.input[place] = new = f"{name}_for_{pick.output[0]}"
                entries[new] = helper.make_node("Gather", [name, position], [new], new, axis=axis)
    for value in main.value_info:
        if value.name in inside:
            value.type.tensor_type.shape.dim[axis].dim_value = 1
    graph.insert_before_readers(model, entries.values())
