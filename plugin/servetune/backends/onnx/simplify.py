"""An equivalent graph that a CPU runs faster."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, dims, editing
from servetune.backends.onnx.narrow import narrow


def simplify(source: Path, target: Path) -> bool:
    """False, with nothing written, if there is nothing to spare."""
    with editing(model := graph.load_model(source, weights=False)) as editor:
        if editor.has_branches() or not narrow(editor) | _turn_keys(editor):
            return False
    graph.load_weights(model, source)
    graph.save_model(model, target)
    return True


def _turn_keys(editor: Editor) -> bool:
    """The exporter transposes attention's keys in nine operators, by way of three axes.

    One does it, and ONNX Runtime folds that one into the product.
    """
    from onnxscript.rewriter.pattern import Pattern  # slow to import

    def long_way(op: Any, keys: Any, rest: Any) -> Any:
        heads, rows, columns = (
            op.Slice(op.Shape(keys), _allow_other_inputs=True) for _ in range(3)
        )
        flat = op.Reshape(keys, op.Concat(rest, rows, columns))
        return op.Reshape(op.Transpose(flat, perm=[0, 2, 1]), op.Concat(heads, columns, rows))

    pattern, turned = Pattern(long_way), False
    for node in editor.graph:
        match = pattern.match(editor.model, editor.graph, node, check_nodes_are_removable=False)
        if match and len(dims(keys := match.bindings["keys"])) == 4:
            editor.before, turned = node, True
            short = editor.add("Transpose", keys, name=node.name, perm=[0, 1, 3, 2])
            editor.replace(node.outputs[0], short)
    return turned
