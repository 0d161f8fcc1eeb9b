"""Computing only the position that is read.

A classifier reads one position of its last layer: `hidden[:, 0]`. After that layer's attention,
every position is computed by itself, so the others need not be.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from servetune.backends.onnx.editing import Editor, dims
from servetune.versions import zip_equal

_ELEMENTWISE = frozenset(
    {"Add", "Cast", "Div", "Erf", "Gelu", "Identity", "Mul", "Relu", "Sigmoid", "Sub", "Tanh"}
)


def narrow(editor: Editor) -> bool:
    """Change a graph that has no branches or loops. False if there is nothing to spare."""
    spared = False
    for pick in [node for node in editor.graph if node.op_type == "Gather"]:
        index, axis = pick.inputs[1].const_value, pick.attributes.get_int("axis", 0)
        known = index is not None and not isinstance(index, ir.ExternalTensor)
        if known and not index.shape and axis in (0, 1) and len(dims(pick.inputs[0])) == 3:
            region = _region(editor.graph, pick, axis)
            if any(node.op_type == "MatMul" for node in region):
                _move(editor, pick, axis, region)
                spared = True
    return spared


def _region(main: ir.Graph, pick: ir.Node, axis: int) -> list[ir.Node]:
    """The nodes that treat each position by itself, and whose results reach only `pick`."""
    length = dims(pick.inputs[0])[axis]

    def has_positions(value: ir.Value | None) -> bool:
        return value is not None and len(shape := dims(value)) == 3 and shape[axis] == length != 0

    def is_by_position(node: ir.Node) -> bool:
        ranks = [len(v.shape) if v and v.shape is not None else None for v in node.inputs]
        if node.op_type == "MatMul":
            return has_positions(node.inputs[0]) and ranks[1] == 2
        last = node.attributes.get_int("axis", -1) in (-1, 2)
        known = node.op_type in _ELEMENTWISE or (node.op_type == "LayerNormalization" and last)
        pairs = zip_equal(node.inputs, ranks)
        return known and all(has_positions(value) or rank in (0, 1) for value, rank in pairs)

    region = {pick}
    for node in reversed(main):
        made, readers = node.outputs[0], node.successors()
        alone = len(node.outputs) == 1 and not made.is_graph_output() and not node.domain
        reaches = readers and region.issuperset(readers)
        if alone and reaches and has_positions(made) and is_by_position(node):
            region.add(node)
    return [node for node in main if node in region and node is not pick]


def _move(editor: Editor, pick: ir.Node, axis: int, region: list[ir.Node]) -> None:
    """Pick the position where tensors enter the region, as an axis of length 1."""
    stem, index = pick.outputs[0].name, pick.inputs[1].const_value.numpy()
    position = editor.constant(np.array([index], np.int64), f"{stem}_position")
    pick.replace_input_with(1, editor.constant(np.int64(0), f"{stem}_first"))
    picked = {node.outputs[0]: node.outputs[0] for node in region}
    for node in region:
        editor.before = node
        for place, value in enumerate(node.inputs):
            if value not in picked and len(value.shape) == 3:
                name = f"{value.name}_for_{stem}"
                picked[value] = editor.add("Gather", value, position, name=name, axis=axis)
            node.replace_input_with(place, picked.get(value, value))
        node.outputs[0].shape = shape = node.outputs[0].shape.copy()
        shape[axis] = 1
