"""One product in place of several with the same input, as attention's three are.

TensorRT joins them itself, but only with constant weights, and even then it adds each one's bias
and parts each one into heads by a kernel of its own. ONNX Runtime does not join them.
"""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx_ir as ir

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, dims, editing
from servetune.versions import zip_equal

_Chain = list[ir.Node]
"""A MatMul, then perhaps the Add of a bias, then perhaps a Reshape and a Transpose into heads."""

_HEADS_FIRST = [0, 2, 1, 3]


def join_products(source: Path, target: Path) -> bool:
    """Write an equivalent graph with fewer operators. False if there is nothing to join."""
    with editing(graph.load_model(source, weights=False)) as editor:
        if editor.has_branches() or not _groups(editor.graph):
            return False
    with editing(model := graph.load_model(source)) as editor:
        for chains in _groups(editor.graph):
            _join(editor, chains)
    graph.save_model(model, target)
    return True


def _follower(node: ir.Node, operator: str) -> ir.Node | None:
    """The only reader of the node's result, if it is this operator and has it as first input."""
    uses = [(reader.op_type, place) for reader, place in node.outputs[0].uses()]
    alone = uses == [(operator, 0)] and not node.outputs[0].is_graph_output()
    return node.successors()[0] if alone else None


def _groups(main: ir.Graph) -> list[list[_Chain]]:
    groups: defaultdict[object, list[_Chain]] = defaultdict(list)
    for node in main:
        if node.op_type != "MatMul" or not node.inputs[1].is_initializer():
            continue
        chain, matrix, heads = [node], dims(node.inputs[1]), None
        add = _follower(node, "Add")
        if add and add.inputs[1].is_initializer() and dims(add.inputs[1]) == matrix[1:]:
            chain.append(add)
        reshape = _follower(chain[-1], "Reshape")
        if reshape and (transpose := _follower(reshape, "Transpose")):
            before, after = dims(reshape.inputs[0]), dims(reshape.outputs[0])
            known = len(before) == 3 and len(after) == 4 and all(after)
            parted = known and before[:2] == after[:2] and isinstance(after[3], int)
            if parted and list(transpose.attributes.get_ints("perm", ())) == _HEADS_FIRST:
                chain, heads = [*chain, reshape, transpose], after[3]
        if len(matrix) == 2:
            groups[node.inputs[0], tuple(matrix), len(chain), heads].append(chain)
    return [chains for chains in groups.values() if len(chains) > 1]


def _join(editor: Editor, chains: list[_Chain]) -> None:
    editor.before = first = chains[0][0]
    flowing, axis, width = first.inputs[0], -1, first.inputs[1].shape[1]
    for step in zip_equal(*chains):
        operator, name = step[0].op_type, f"{step[0].outputs[0].name}_joined"
        if operator == "Transpose":
            flowing = editor.add(operator, flowing, name=name, perm=_HEADS_FIRST)
            continue
        if operator == "Reshape":
            size = step[0].outputs[0].shape[3]
            axis, width = 1, width // size
            values = np.array([0, 0, len(chains) * width, size], np.int64)
        else:
            values = np.concatenate([node.inputs[1].const_value.numpy() for node in step], -1)
        flowing = editor.add(operator, flowing, editor.constant(values, f"{name}_by"), name=name)
    widths = editor.constant(np.full(len(chains), width, np.int64), f"{name}_widths")
    split = editor.add("Split", flowing, widths, name=f"{name}_split", axis=axis).producer()
    split.resize_outputs(len(chains))
    for chain, part in zip_equal(chains, split.outputs):
        editor.replace(chain[-1].outputs[0], part)
