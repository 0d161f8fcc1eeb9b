"""INT8 and FP8 graphs: Q/DQ pairs in the form that TensorRT fuses, with scales from ranges.

ModelOpt decides which convolutions are worth it, but its quantizer does not place the pairs: it
insists on calibrating again, also quantizes attention's products and residual sums, which costs
transformers their accuracy, and patches ONNX Runtime's quantizer for the whole process. Its own
placement is tried too, as the `-modelopt` candidates, where these fail.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon
from modelopt.onnx.quantization.graph_selection import find_nodes_from_convs_to_exclude
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from servetune.backends.onnx import graph
from servetune.backends.onnx.graph import Ranges
from servetune.backends.onnx.weights import has_range, nothing_to_quantize, quantizable_nodes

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
    nodes = quantizable_nodes(model, ranges, keep_float)
    types = graph.infer_types(model)
    bare = onnx_graphsurgeon.import_onnx(graph.skeleton(model))
    unsuited = set(find_nodes_from_convs_to_exclude(bare, precision))
    nodes = [n for n in nodes if n.name not in unsuited and types[n.input[1]] != TensorProto.DOUBLE]
    if not nodes:
        raise nothing_to_quantize(precision)

    shortcuts = _shortcuts(model, nodes, ranges, keep_float)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    weighted = {node.name for node in nodes}
    pairs = _Pairs(model, precision)
    for node in model.graph.node:
        if node.name in weighted:
            weight = weights[node.input[1]]
            node.input[0] = pairs.activation(node.input[0], ranges, weight.data_type)
            node.input[1] = pairs.weight(weight, _channel_axis(node, weight))
        elif node.name in shortcuts:
            index = shortcuts[node.name]
            node.input[index] = pairs.activation(node.input[index], ranges, types[node.output[0]])
        pairs.nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(pairs.nodes)


def retype_as_fp8(model: ModelProto) -> None:
    """Make every pair an FP8 one. A zero point decides the type, and is the same byte in both."""
    zeros = {node.input[2] for node in model.graph.node if node.op_type.endswith("uantizeLinear")}
    for tensor in model.graph.initializer:
        if tensor.name in zeros:
            tensor.data_type = TensorProto.FLOAT8E4M3FN
    model.ir_version = max(model.ir_version, _IR_VERSION)
    del model.graph.value_info[:]


class _Pairs:
    """Makes one Q/DQ pair for each tensor, and lists the graph's nodes in their new order."""

    def __init__(self, model: ModelProto, precision: str) -> None:
        self.nodes: list[NodeProto] = []
        self._initializers = model.graph.initializer
        self._precision = precision
        self._made: set[str] = set()

    def activation(self, name: str, ranges: Ranges, float_type: int) -> str:
        peak = max(map(abs, ranges[name]))
        return self._pair(name, name, np.array(peak), float_type)

    def weight(self, tensor: TensorProto, axis: int) -> str:
        values = np.abs(numpy_helper.to_array(tensor))
        peaks = values.max(axis=tuple(a for a in range(values.ndim) if a != axis))
        stem = f"{tensor.name}_axis{axis}"
        return self._pair(tensor.name, stem, peaks, tensor.data_type, axis)

    def _pair(
        self, name: str, stem: str, peak: np.ndarray, float_type: int, axis: int | None = None
    ) -> str:
        quantized, restored = f"{stem}_quantized", f"{stem}_dequantized"
        if stem in self._made:
            return restored
        self._made.add(stem)
        scale = np.maximum(peak.astype(np.float64) / _LARGEST[self._precision], _SMALLEST_SCALE)
        constants = {
            f"{stem}_scale": np.asarray(scale, helper.tensor_dtype_to_np_dtype(float_type)),
            f"{stem}_zero_point": np.zeros(peak.shape, np.int8),
        }
        self._initializers.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
        for op, source, result in (
            ("QuantizeLinear", name, quantized),
            ("DequantizeLinear", quantized, restored),
        ):
            self.nodes.append(
                helper.make_node(op, [source, *constants], [result], f"{stem}_{op}", axis=axis)
            )
        return restored


def _channel_axis(node: NodeProto, weight: TensorProto) -> int:
    """The axis of the weight that counts output channels."""
    return 0 if node.op_type == "Conv" or graph.integer(node, "transB") else len(weight.dims) - 1


def _shortcuts(
    model: ModelProto, weighted: list[NodeProto], ranges: Ranges, keep_float: Collection[str]
) -> dict[str, int]:
    """For each sum of a quantized convolution and a shortcut, which input is the shortcut.

    TensorRT fuses the sum into the convolution only if the shortcut is quantized too.
    """
    depth: dict[str, int] = {}
    for node in model.graph.node:
        level = 1 + max((depth.get(name, 0) for name in node.input), default=0)
        depth |= dict.fromkeys(node.output, level)
    convolved = {node.output[0] for node in weighted if node.op_type == "Conv"}
    found = {}
    for node in model.graph.node:
        if node.op_type == "Add" and node.name not in keep_float:
            shortcut, main = sorted((0, 1), key=lambda index: depth.get(node.input[index], 0))
            if node.input[main] in convolved and has_range(ranges, node.input[shortcut]):
                found[node.name] = shortcut
    return found
