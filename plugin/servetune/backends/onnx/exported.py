"""Small changes to an exported graph, and what its lookup tables allow of the inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import TensorProto
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, editing, maker

_SAME_VALUES = {"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def prepare(path: Path, inputs: Sequence[onnx.ValueInfoProto]) -> None:
    """Rewrite the graph in place. Its external weights are neither read nor moved."""
    model = graph.load_model(path, weights=False)
    present = {value.name: value for value in model.graph.input}
    ordered = [present.get(value.name, value) for value in inputs]  # exporters drop unused ones
    del model.graph.input[:]
    model.graph.input.extend(ordered)
    with editing(model, "index_guard") as editor:
        _unguard_softmax(editor)
        _guard_computed_indices(editor)
        ClearMetadataAndDocStringPass()(editor.model)  # stack traces, with this machine's paths
    path.write_bytes(model.SerializeToString())


def table_sizes(path: Path) -> dict[str, int]:
    """For each input that indexes lookup tables as it is, the length of the shortest."""
    main = ir.from_proto(graph.load_model(path, weights=False).graph)
    sizes: dict[str, int] = {}
    for indices, length in _lookups(main):
        if name := _origin(indices):
            sizes[name] = min(length, sizes.get(name, length))
    return sizes


def _origin(value: ir.Value) -> str | None:
    """The integer input whose values are all that this tensor holds."""
    integers = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8, TensorProto.INT16)
    widens = maker(value) == "Cast" and value.producer().attributes.get_int("to") in integers[:2]
    if widens or maker(value) in _SAME_VALUES:
        return _origin(value.producer().inputs[0])
    return value.name if value.is_graph_input() and value.dtype in integers else None


def _lookups(main: ir.Graph) -> set[tuple[ir.Value, int]]:
    """The indices into each table, and its length."""
    return {
        (node.inputs[1], node.inputs[0].const_value.shape[node.attributes.get_int("axis", 0)])
        for node in main
        if node.op_type == "Gather" and node.inputs[0].is_initializer()
    }


def _unguard_softmax(editor: Editor) -> None:
    """Drop the exporter's `where(isnan(p), 0, p)`, which keeps attention from being fused.

    It is there for rows with every position masked. Such a call now gives NaN, and so goes to
    the original.
    """
    for node in () if editor.has_branches() else editor.graph:
        if node.op_type == "Where" and not node.outputs[0].is_graph_output():
            test, _, scores = node.inputs
            guards = maker(test) == "IsNaN" and test.producer().inputs[0] is scores
            readers = {reader.op_type for reader in node.successors()}
            if guards and maker(scores) == "Softmax" and readers == {"MatMul"}:
                node.outputs[0].replace_all_uses_with(scores)
    editor.prune()


def _guard_computed_indices(editor: Editor) -> None:
    """Make an output not finite when an index computed from the inputs is outside its table.

    PyTorch raises then. ONNX counts a negative index from the end, and TensorRT checks nothing.
    """
    add, outputs = editor.add, editor.graph.outputs
    varying = editor.varying(unless=("Shape", "Size"))
    lookups = [
        (v, length) for v, length in _lookups(editor.graph) if v in varying and not _origin(v)
    ]
    output = next((value for value in outputs if value.dtype in graph.FLOATS), None)
    if not lookups or output is None:
        return

    def constant(value: int) -> ir.Value:
        return add("Constant", value=ir.tensor(value, ir.DataType.INT64))

    valid = None
    for indices, length in sorted(lookups, key=lambda pair: (pair[0].name, pair[1])):
        wide = add("Cast", indices, to=TensorProto.INT64)
        low = add("GreaterOrEqual", add("ReduceMin", wide, keepdims=0), constant(0))
        inside = add("And", low, add("Less", add("ReduceMax", wide, keepdims=0), constant(length)))
        valid = inside if valid is None else add("And", valid, inside)
    guarded = add("Div", output, add("Cast", valid, to=output.dtype))
    guarded.name, guarded.type, guarded.shape = output.name, output.type, output.shape
    output.name += "_unguarded"
    outputs[outputs.index(output)] = guarded
