"""Small changes to an exported graph, and what its lookup tables allow of the inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from servetune.backends.onnx import graph as graphs

_SAME_VALUES = {
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}


def prepare(path: Path, inputs: Sequence[onnx.ValueInfoProto]) -> None:
    """Rewrite the graph in place. Its external weights are neither read nor moved."""
    model = graphs.load_model(path, weights=False)
    present = {value.name: value for value in model.graph.input}
    ordered = [present.get(value.name, value) for value in inputs]  # exporters drop unused ones
    del model.graph.input[:]
    model.graph.input.extend(ordered)
    _unguard_softmax(model.graph)
    _guard_computed_indices(model.graph)
    for part in (model.graph, *model.graph.node):
        del part.metadata_props[:]  # stack traces, with this machine's paths
    path.write_bytes(model.SerializeToString())


def table_sizes(path: Path) -> dict[str, int]:
    """For each input that indexes lookup tables as it is, the length of the shortest."""
    graph = graphs.load_model(path, weights=False).graph
    origins = _origins(graph)
    sizes: dict[str, int] = {}
    for node, length in _lookups(graph):
        if name := origins.get(node.input[1]):
            sizes[name] = min(length, sizes.get(name, length))
    return sizes


def _origins(graph: GraphProto) -> dict[str, str]:
    """For each tensor that holds just an integer input's values, that input."""
    integers = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8, TensorProto.INT16)
    origins = {v.name: v.name for v in graph.input if v.type.tensor_type.elem_type in integers}
    for node in graph.node:
        widens = node.op_type == "Cast" and any(a.i in integers[:2] for a in node.attribute)
        if (widens or node.op_type in _SAME_VALUES) and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
    return origins


def _lookups(graph: GraphProto) -> list[tuple[NodeProto, int]]:
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    return [
        (node, tables[node.input[0]][graphs.integer(node, "axis")])
        for node in graph.node
        if node.op_type == "Gather" and node.input[0] in tables
    ]


def _unguard_softmax(graph: GraphProto) -> None:
    """Drop the exporter's `where(isnan(p), 0, p)`, which keeps attention from being fused.

    It is there for rows with every position masked. Such a call now gives NaN, and so goes to
    the original.
    """
    made_by = {name: node for node in graph.node for name in node.output}
    results = {value.name for value in graph.output}
    bypassed = {}
    for node in graph.node:
        if node.op_type == "Where" and node.output[0] not in results:
            test, scores = made_by.get(node.input[0]), made_by.get(node.input[2])
            if test and scores and (test.op_type, scores.op_type) == ("IsNaN", "Softmax"):
                readers = [other for other in graph.node if node.output[0] in other.input]
                if test.input[0] == node.input[2] and {r.op_type for r in readers} == {"MatMul"}:
                    bypassed[node.output[0]] = node.input[2]
    if len(list(graphs.all_graphs(graph))) > 1 or not bypassed:
        return
    for node in graph.node:
        node.input[:] = [bypassed.get(name, name) for name in node.input]
    needed = set(results)
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)


def _guard_computed_indices(graph: GraphProto) -> None:
    """Make an output not finite when an index computed from the inputs is outside its table.

    PyTorch raises then. ONNX counts a negative index from the end, and TensorRT checks nothing.
    """
    from_values = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not from_values.isdisjoint(node.input):
            from_values.update(node.output)
    computed = from_values - _origins(graph).keys()
    lookups = {(n.input[1], length) for n, length in _lookups(graph) if n.input[1] in computed}
    output = next((v for v in graph.output if v.type.tensor_type.elem_type in graphs.FLOATS), None)
    if not lookups or output is None:
        return

    def add(op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"index_guard_{len(graph.node)}"
        graph.node.append(
            helper.make_node(op_type, inputs, [name], name, None, None, None, **attributes)
        )
        return name

    def constant(value: int) -> str:
        return add("Constant", value=helper.make_tensor("", TensorProto.INT64, [], [value]))

    unguarded = f"{output.name}_unguarded"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [unguarded if name == output.name else name for name in names]
    valid = None
    for indices, length in sorted(lookups):
        wide = add("Cast", indices, to=TensorProto.INT64)
        low = add("GreaterOrEqual", add("ReduceMin", wide, keepdims=0), constant(0))
        inside = add("And", low, add("Less", add("ReduceMax", wide, keepdims=0), constant(length)))
        valid = inside if valid is None else add("And", valid, inside)
    assert valid is not None
    add("Div", unguarded, add("Cast", valid, to=output.type.tensor_type.elem_type))
    graph.node[-1].output[0] = output.name
