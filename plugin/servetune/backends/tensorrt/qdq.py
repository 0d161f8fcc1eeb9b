"""INT8 and FP8 graphs: Q/DQ pairs in the form that TensorRT fuses, with scales from ranges.

ModelOpt decides which convolutions are worth it, but its quantizer does not place the pairs: it
insists on calibrating again, also quantizes attention's products and residual sums, which costs
transformers their accuracy, and patches ONNX Runtime's quantizer for the whole process. Its own
placement is tried too, as the `-modelopt` candidates, where these fail.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon
import onnx_ir as ir
from modelopt.onnx.quantization.graph_selection import find_nodes_from_convs_to_exclude
from onnx import ModelProto, TensorProto

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, editing
from servetune.backends.onnx.graph import Ranges
from servetune.backends.onnx.weights import array, has_range, nothing_to_quantize, quantizable_nodes

# What the largest value becomes. FP8 reaches 448, but room above costs a floating-point format
# none of its precision, and some kernels hold the sum of unscaled products in FP16.
_LARGEST = {"int8": 127.0, "fp8": 24.0}
# Scales end up in FP16, where a smaller one is subnormal and its reciprocal may overflow.
_SMALLEST_SCALE = float(np.finfo(np.float16).tiny)
_OPSET, _IR_VERSION = 19, 9  # The first with FP8, and with FP16 scales.


def insert_qdq(
    model: ModelProto, precision: str, ranges: Ranges, keep_float: Collection[str]
) -> None:
    """Quantize the inputs and weights of the weighted nodes, and convolutions' shortcuts.

    The pairs are INT8 in type until `retype_as_fp8`, because AutoCast cannot read FP8 constants.
    """
    graph.raise_opset(model, _OPSET)
    with editing(model) as editor:
        nodes = quantizable_nodes(editor, ranges, keep_float)
        chosen = {node.name for node in nodes if node.inputs[1].dtype != TensorProto.DOUBLE}
    graph.infer_types(model)
    bare = onnx_graphsurgeon.import_onnx(graph.skeleton(model))
    chosen -= set(find_nodes_from_convs_to_exclude(bare, precision))
    if not chosen:
        raise nothing_to_quantize(precision)

    with editing(model) as editor:
        shortcuts = _shortcuts(editor.graph, chosen, ranges, keep_float)
        pair = functools.cache(functools.partial(_pair, editor, ranges, _LARGEST[precision]))
        for node in editor.graph:
            editor.before = node
            if node.name in chosen:
                activation, weight = node.inputs[:2]
                node.replace_input_with(0, pair(activation, weight.dtype, None))
                node.replace_input_with(1, pair(weight, weight.dtype, _channel_axis(node)))
            elif (place := shortcuts.get(node)) is not None:
                node.replace_input_with(
                    place, pair(node.inputs[place], node.outputs[0].dtype, None)
                )


def retype_as_fp8(model: ModelProto) -> None:
    """Make every pair an FP8 one. A zero point decides the type, and is the same byte in both."""
    zeros = {node.input[2] for node in model.graph.node if node.op_type.endswith("uantizeLinear")}
    for tensor in model.graph.initializer:
        if tensor.name in zeros:
            tensor.data_type = TensorProto.FLOAT8E4M3FN
    model.ir_version = max(model.ir_version, _IR_VERSION)
    del model.graph.value_info[:]


def _pair(
    editor: Editor,
    ranges: Ranges,
    largest: float,
    value: ir.Value,
    dtype: ir.DataType,
    axis: int | None,
) -> ir.Value:
    """Quantize and restore an activation, or a weight with a scale for each place on `axis`."""
    if axis is None:
        stem, peak = value.name, np.abs(ranges[value.name]).max()
    else:
        others = tuple(other for other in range(len(value.shape)) if other != axis)
        stem, peak = f"{value.name}_axis{axis}", np.abs(array(value)).max(axis=others)
    scale = np.maximum(peak.astype(np.float64) / largest, _SMALLEST_SCALE).astype(dtype.numpy())
    zero = np.zeros(scale.shape, np.int8)
    grid = editor.constant(scale, f"{stem}_scale"), editor.constant(zero, f"{stem}_zero_point")
    for op, result in (("QuantizeLinear", "quantized"), ("DequantizeLinear", "dequantized")):
        value = editor.add(op, value, *grid, name=f"{stem}_{op}", axis=axis)
        value.name = f"{stem}_{result}"
    return value


def _channel_axis(node: ir.Node) -> int:
    """The axis of the weight that counts output channels."""
    first = node.op_type == "Conv" or node.attributes.get_int("transB")
    return 0 if first else len(node.inputs[1].shape) - 1


def _shortcuts(
    main: ir.Graph, chosen: set[str], ranges: Ranges, keep_float: Collection[str]
) -> dict[ir.Node, int]:
    """For each sum of a quantized convolution and a shortcut, which input is the shortcut.

    TensorRT fuses the sum into the convolution only if the shortcut is quantized too.
    """
    depth: dict[ir.Value, int] = {}
    convolved = {node.outputs[0] for node in main if node.op_type == "Conv" and node.name in chosen}
    found = {}
    for node in main:
        depths = [depth.get(value, 0) for value in node.inputs]
        depth |= dict.fromkeys(node.outputs, 1 + max(depths, default=0))
        if node.op_type == "Add" and node.name not in keep_float:
            shortcut, deeper = sorted((0, 1), key=depths.__getitem__)
            if node.inputs[deeper] in convolved and has_range(ranges, node.inputs[shortcut].name):
                found[node] = shortcut
    return found
