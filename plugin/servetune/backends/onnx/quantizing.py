"""Write a precision into an ONNX graph for ONNX Runtime on the CPU, with its own quantizer."""

from __future__ import annotations

import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import ModelProto, TensorProto
from onnxruntime.quantization import CalibrationMethod, QuantizationMode, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import add_infer_metadata

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, editing
from servetune.backends.onnx.graph import Ranges
from servetune.backends.onnx.session import saturates
from servetune.backends.onnx.weights import (
    array,
    has_range,
    nothing_to_quantize,
    quantizable_nodes,
    swap_weight,
)
from servetune.errors import ServeTuneError

PRECISIONS = ("fp32", "int8")

# Between convolutions these stay in INT8, so that no tensor goes to float and back.
_BETWEEN_CONVOLUTIONS = frozenset(
    {"Add", "AveragePool", "Clip", "Concat", "GlobalAveragePool", "MaxPool", "Relu"}
)
_WEIGHTED = ("MatMul", "Gemm", "Conv")
_PER_CHANNEL_OPSET = 13


def convert(
    source: Path,
    target: Path,
    precision: str,
    *,
    ranges: Ranges | None = None,
    keep_float: Collection[str] = (),
) -> None:
    """Write `source` to `target` in `precision`, leaving the nodes in `keep_float` as they are.

    INT8 is static with `ranges` and dynamic without.
    """
    if precision not in PRECISIONS:
        raise ServeTuneError(
            f"The precision is {precision} but ONNX Runtime on the CPU runs fp32 or int8. "
            "Choose one of those, or the tensorrt backend."
        )
    model = graph.load_model(source)
    if precision == "int8":
        graph.raise_opset(model, _PER_CHANNEL_OPSET)
        graph.infer_types(model)
        add_infer_metadata(model)  # Else the quantizer saves and reloads the model to infer types.
        if ranges is None:
            quantizer = _dynamic(model, keep_float)
        else:
            quantizer = _static(model, ranges, keep_float)
        quantizer.quantize_model()
        quantizer.model.topological_sort()
        model = quantizer.model.model
        del model.graph.value_info[:], quantizer
    graph.save_model(model, target)


def _dynamic(model: ModelProto, keep_float: Collection[str]) -> ONNXQuantizer:
    with editing(model) as editor:
        # Convolutions stay in float: ConvInteger is slower than the float kernel.
        names = [n.name for n in _weighted(editor, None, keep_float) if n.op_type != "Conv"]
    if not names:
        raise nothing_to_quantize("dynamic int8")
    return ONNXQuantizer(
        model,
        per_channel=True,
        reduce_range=saturates(),
        mode=QuantizationMode.IntegerOps,
        static=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=None,
        # The quantizer splits each Gemm into an Add and a MatMul with this suffix.
        nodes_to_quantize=names + [f"{name}_MatMul" for name in names],
        nodes_to_exclude=[],
        op_types_to_quantize=["MatMul"],
        extra_options={"MatMulConstBOnly": True},
    )


def _static(model: ModelProto, ranges: Ranges, keep_float: Collection[str]) -> QDQQuantizer:
    with editing(model) as editor:
        nodes = _weighted(editor, ranges, keep_float)
        ranges = _around_activations(editor.graph, ranges)
        nodes = [n for n in nodes if n.op_type != "Conv" or has_range(ranges, n.outputs[0].name)]
        if not nodes:
            raise nothing_to_quantize("int8")
        for node in [n for n in nodes if set(n.inputs[1].consumers()).difference(nodes)]:
            swap_weight(editor, node, "copy")  # A float node reads it too: a tied embedding, say.
        nodes += _between_convolutions(editor.graph, nodes, ranges, keep_float)
        ranges = {**ranges, **_branch_off_inputs(editor, nodes, ranges)}
        names, op_types = [n.name for n in nodes], sorted({n.op_type for n in nodes})
    ends = {
        name: (np.array(low, np.float32), np.array(high, np.float32))
        for name, (low, high) in ranges.items()
    }
    return QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=saturates(),
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ends),
        nodes_to_quantize=names,
        nodes_to_exclude=[],
        op_types_to_quantize=op_types,
        # These two have integer kernels that give floats, which spares a rounding.
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
    )


def _weighted(editor: Editor, ranges: Ranges | None, keep_float: Collection[str]) -> list[ir.Node]:
    """The quantizers take FP32, and assume that all readers of a weight take it the same way."""
    nodes = quantizable_nodes(editor, ranges, keep_float)
    for node in editor.graph:
        turns = node.op_type == "Gemm" and node.attributes.get_int("transB")
        if turns and node.inputs[1].is_initializer():
            swap_weight(editor, node, "transposed", np.transpose)
            node.attributes["transB"] = ir.AttrInt64("transB", 0)
    return [node for node in nodes if node.inputs[1].dtype == TensorProto.FLOAT]


def _branch_off_inputs(editor: Editor, nodes: list[ir.Node], ranges: Ranges) -> Ranges:
    """Give the weighted nodes copies of their float inputs, and return the ranges of the copies.

    The quantizer rounds a tensor for all of its readers, which would degrade a transformer's
    residual stream. ONNX Runtime removes the copying when it loads the model.
    """
    integer = {node.outputs[0] for node in nodes if node.op_type not in ("MatMul", "Gemm")}
    integer |= {value for node in nodes if node.op_type not in _WEIGHTED for value in node.inputs}
    copies = {}
    for node in nodes:
        value = node.inputs[0]
        if node.op_type in _WEIGHTED and value not in integer and value.type:
            if value not in copies:
                copies[value] = editor.add("Identity", value, name=f"{value.name}_branch")
                copies[value].type, copies[value].shape = value.type, value.shape
            node.replace_input_with(0, copies[value])
    return {copy.name: ranges[value.name] for value, copy in copies.items()}


def _around_activations(main: ir.Graph, ranges: Ranges) -> Ranges:
    """The ranges, made to hold what each Relu and Clip does.

    The quantizer removes those nodes and leaves their work to the range, but a calibration cache
    has symmetric ranges, and none for a tensor that TensorRT fused away.
    """
    result = dict(ranges)
    for node in main:
        if node.op_type not in ("Relu", "Clip") or (name := node.outputs[0].name) not in ranges:
            continue
        bounds = [0.0 if node.op_type == "Relu" else -math.inf, math.inf]
        for index, bound in enumerate(node.inputs[1:]):
            if bound:
                bounds[index] = array(bound).item() if bound.is_initializer() else math.nan
        low, high = result.pop(name)
        if bounds[0] <= 0 <= bounds[1]:  # Every quantized range holds 0.
            result[name] = (max(low, bounds[0]), min(high, bounds[1]))
            result.setdefault(node.inputs[0].name, (low, high))
    return result


def _between_convolutions(
    main: ir.Graph, weighted: list[ir.Node], ranges: Ranges, keep_float: Collection[str]
) -> list[ir.Node]:
    """The cheap nodes that work only on what quantized convolutions produce or read."""
    convolutions = [node for node in weighted if node.op_type == "Conv"]
    quantized = {value for node in convolutions for value in (node.inputs[0], node.outputs[0])}
    found = []
    for node in main:
        if node.op_type in _BETWEEN_CONVOLUTIONS and node.name not in keep_float:
            data = node.inputs[:1] if node.op_type == "Clip" else node.inputs
            if quantized.issuperset(data) and has_range(ranges, node.outputs[0].name):
                quantized.add(node.outputs[0])
                found.append(node)
    return found
