"""Dynamic INT8 in which no row's scale depends on another's.

ONNX Runtime's own has one scale for a whole tensor, so a row with large activations coarsens the
answers of all that share its batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from pathlib import Path

import onnx_ir as ir
from onnx import ModelProto, helper

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, editing
from servetune.backends.onnx.weights import is_plain_matrix, nothing_to_quantize, quantizable_nodes
from servetune.backends.onnxruntime.products import DOMAIN, Product

_PAST_CACHES = 2**22  # weights


def convert_by_row(
    source: Path, target: Path, way: Callable[[Editor], Product], keep_float: Collection[str] = ()
) -> None:
    """The graph must have opset 18 or later."""
    model = graph.load_model(source)
    del model.graph.value_info[:]
    with editing(model, "by_row") as editor:
        nodes = list(filter(_is_plain_product, quantizable_nodes(editor, None, keep_float)))
        if not nodes:
            raise nothing_to_quantize("dynamic int8")
        multiply = way(editor)
        for node in nodes:
            editor.before = node
            product = multiply(
                node.inputs[0], node.inputs[1], bool(node.attributes.get_int("transB"))
            )
            if any(node.inputs[2:]):
                product = editor.add("Add", product, node.inputs[2])
            editor.replace(node.outputs[0], product)
    if all(entry.domain != DOMAIN for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    graph.save_model(model, target)


def _is_plain_product(node: ir.Node) -> bool:
    factors = {node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
    return is_plain_matrix(node) and factors == {1}


def waits_for_weights(model: ModelProto) -> bool:
    """Whether it has large matrices that each see one line of a row, as a decoding step's do."""
    main, nodes = model.graph, graph.weighted_nodes(model)
    values = *main.input, *main.value_info
    shapes = {v.name: [axis.dim_value for axis in v.type.tensor_type.shape.dim] for v in values}
    shapes |= {tensor.name: list(tensor.dims) for tensor in main.initializer}
    lines, weights = ([shapes.get(node.input[side], []) for node in nodes] for side in (0, 1))
    single = all(shape and math.prod(shape[1:-1]) == 1 for shape in lines)
    return single and sum(map(math.prod, weights)) >= _PAST_CACHES
