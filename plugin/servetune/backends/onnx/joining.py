"""One product in place of several with the same input, as attention's three are.

TensorRT joins them itself, but only with constant weights, and even then it adds each one's bias
and parts each one into heads by a kernel of its own. ONNX Runtime does not join them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from servetune.backends.onnx import graph
from servetune.backends.onnx.weights import prune

_Chain = list[NodeProto]
"""A MatMul, then perhaps the Add of a bias, then perhaps a Reshape and a Transpose into heads."""

_HEADS_FIRST = [0, 2, 1, 3]


def join_products(source: Path, target: Path) -> bool:
    """Write an equivalent graph with fewer operators. False if there is nothing to join."""
    if not any(_groups(graph.load_model(source, weights=False))):
        return False
    model = graph.load_model(source)
    replaced: dict[str, list[NodeProto]] = {}
    for chains in list(_groups(model)):
        replaced |= {node.name: [] for chain in chains for node in chain}
        replaced[chains[0][0].name] = _joined(model, chains)
    ordered = [new for node in model.graph.node for new in replaced.get(node.name, [node])]
    del model.graph.node[:]
    model.graph.node.extend(ordered)
    prune(model)
    graph.save_model(model, target)
    return True


def _groups(model: ModelProto) -> Iterator[list[_Chain]]:
    main = model.graph
    if len(list(graph.all_graphs(main))) > 1:
        return
    constants = {tensor.name for tensor in main.initializer}
    shapes, readers = graph.shapes(model), graph.readers(model)

    def follower(node: NodeProto, operator: str) -> NodeProto | None:
        found = readers[node.output[0]]
        alone = len(found) == 1 and found[0].op_type == operator
        return found[0] if alone and found[0].input[0] == node.output[0] else None

    groups: defaultdict[object, list[_Chain]] = defaultdict(list)
    for node in main.node:
        if node.op_type != "MatMul" or node.input[1] not in constants:
            continue
        chain, matrix, heads = [node], shapes[node.input[1]], None
        add = follower(node, "Add")
        if add and add.input[1] in constants and shapes[add.input[1]] == matrix[1:]:
            chain.append(add)
        reshape = follower(chain[-1], "Reshape")
        if reshape and (transpose := follower(reshape, "Transpose")):
            before, after = (shapes.get(name, []) for name in (reshape.input[0], reshape.output[0]))
            known = len(before) == 3 and len(after) == 4 and all(after)
            order = [axis for attribute in transpose.attribute for axis in attribute.ints]
            parted = known and before[:2] == after[:2] and isinstance(after[3], int)
            if parted and order == _HEADS_FIRST:
                chain, heads = [*chain, reshape, transpose], after[3]
        if len(matrix) == 2:
            groups[node.input[0], tuple(matrix), len(chain), heads].append(chain)
    yield from (chains for chains in groups.values() if len(chains) > 1)


def _joined(model: ModelProto, chains: list[_Chain]) -> list[NodeProto]:
    initializers, first = model.graph.initializer, chains[0]
    stored = {tensor.name: tensor for tensor in initializers}

    def constant(name: str, values: np.ndarray) -> str:
        initializers.append(numpy_helper.from_array(values, name))
        return name

    nodes, flowing = [], first[0].input[0]
    axis, width = -1, stored[first[0].input[1]].dims[1]
    for step in zip(*chains, strict=True):
        operator, name = step[0].op_type, f"{step[0].output[0]}_joined"
        if operator == "Transpose":
            nodes.append(helper.make_node(operator, [flowing], [name], name, perm=_HEADS_FIRST))
        else:
            if operator == "Reshape":
                size = int(graph.shapes(model)[step[0].output[0]][3])
                axis, width = 1, width // size
                values = np.array([0, 0, len(chains) * width, size], np.int64)
            else:
                values = np.concatenate(
                    [numpy_helper.to_array(stored[n.input[1]]) for n in step], -1
                )
            inputs = [flowing, constant(f"{name}_by", values)]
            nodes.append(helper.make_node(operator, inputs, [name], name))
        flowing = name
    widths = constant(f"{flowing}_widths", np.full(len(chains), width, np.int64))
    results = [chain[-1].output[0] for chain in chains]
    return [
        *nodes,
        helper.make_node("Split", [flowing, widths], results, f"{flowing}_split", axis=axis),
    ]
