"""Weights that several plans share: taken out of the graph, and given to each plan as inputs.

Only matrices and lookup tables are taken. TensorRT reads those as they lie, whereas it would
rearrange a convolution's filters on every call.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir
import safetensors.numpy
from onnx import TensorProto

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import editing

_READ_AS_THEY_LIE = {("MatMul", 1), ("Gemm", 1), ("Gather", 0)}
_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)  # it would narrow a DOUBLE
_FEWEST_VALUES = 1024


def share_weights(source: Path, target: Path, weights: Path) -> None:
    """Write the graph, with the weights as its last inputs, and if any, a file of their bytes."""
    taken = {}
    with editing(model := graph.load_model(source)) as editor:
        for weight in list(filter(_is_shareable, editor.graph.initializers.values())):
            taken[weight.name] = weight.const_value.numpy().reshape(-1).view(np.uint8)
            editor.graph.inputs.append(editor.graph.initializers.pop(weight.name))
    if taken:
        safetensors.numpy.save_file(taken, weights)
    graph.save_model(model, target)


def _is_shareable(weight: ir.Value) -> bool:
    reads = {(node.op_type, place) for node, place in weight.uses()}
    return (
        bool(reads)
        and reads <= _READ_AS_THEY_LIE
        and all(node.graph is weight.graph for node in weight.consumers())
        and not (weight.is_graph_input() or weight.is_graph_output())
        and weight.dtype in _TYPES
        and len(weight.shape) == 2
        and weight.const_value.size >= _FEWEST_VALUES
    )
