"""Write a precision into an ONNX graph for ONNX Runtime on the CPU, with its own quantizer."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QuantizationMode, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import add_infer_metadata

from servetune.backends.onnx import graph
from servetune.backends.onnx.graph import Ranges
from servetune.backends.onnx.weights import has_range, nothing_to_quantize, prune, quantizable_nodes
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
        nodes = quantizable_nodes(model, ranges, keep_float)
        types = graph.infer_types(model)
        nodes = [node for node in nodes if types[node.input[1]] == TensorProto.FLOAT]
        add_infer_metadata(model)  # Else the quantizer saves and reloads the model to infer types.
        if ranges is None:
            model = _dynamic(model, nodes)
        else:
            model = _static(model, nodes, ranges, keep_float)
        del model.graph.value_info[:]
    graph.save_model(model, target)


@functools.cache
def saturates() -> bool:
    """Whether this CPU sums pairs of UINT8 x INT8 products in 16 bits, as x86 without VNNI does."""
    size = 64
    product = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["c"])],
        "probe",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, [size, size])],
        [helper.make_tensor_value_info("c", TensorProto.INT32, [size, size])],
        [numpy_helper.from_array(np.full((size, size), 127, np.int8), "b")],
    )
    model = helper.make_model(product, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    (sums,) = session.run(None, {"a": np.full((size, size), 255, np.uint8)})
    return bool((sums != size * 255 * 127).any())


def _dynamic(model: ModelProto, nodes: list[NodeProto]) -> ModelProto:
    # Convolutions stay in float: ConvInteger is slower than the float kernel.
    names = [node.name for node in nodes if node.op_type != "Conv"]
    if not names:
        raise nothing_to_quantize("dynamic int8")
    _untranspose_weights(model)
    quantizer = ONNXQuantizer(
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
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return quantizer.model.model


def _static(
    model: ModelProto, nodes: list[NodeProto], ranges: Ranges, keep_float: Collection[str]
) -> ModelProto:
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset < _PER_CHANNEL_OPSET:
        raise ServeTuneError(
            f"The model has opset {opset} but static int8 needs {_PER_CHANNEL_OPSET} or later. "
            "Export it with a newer opset."
        )
    ranges = _around_activations(model, ranges)
    nodes = [n for n in nodes if n.op_type != "Conv" or has_range(ranges, n.output[0])]
    if not nodes:
        raise nothing_to_quantize("int8")
    _untranspose_weights(model)
    _unshare_weights(model, nodes)
    nodes += _between_convolutions(model, nodes, ranges, keep_float)
    nodes_to_quantize = [node.name for node in nodes]
    op_types = sorted({node.op_type for node in nodes})
    ranges = {**ranges, **_branch_off_inputs(model, nodes, ranges)}
    ends = {
        name: (np.array(low, np.float32), np.array(high, np.float32))
        for name, (low, high) in ranges.items()
    }
    quantizer = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=saturates(),
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ends),
        nodes_to_quantize=nodes_to_quantize,
        nodes_to_exclude=[],
        op_types_to_quantize=op_types,
        # These two have integer kernels that give floats, which spares a rounding.
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return quantizer.model.model


def _branch_off_inputs(model: ModelProto, nodes: list[NodeProto], ranges: Ranges) -> Ranges:
    """Give the weighted nodes copies of their float inputs, and return the ranges of the copies.

    The quantizer rounds a tensor for all of its readers, which would degrade a transformer's
    residual stream. ONNX Runtime removes the copying when it loads the model.
    """
    integer = {node.output[0] for node in nodes if node.op_type not in ("MatMul", "Gemm")}
    integer |= {name for node in nodes if node.op_type not in _WEIGHTED for name in node.input}
    values = {v.name: v for v in (*model.graph.value_info, *model.graph.input, *model.graph.output)}
    copies = {}
    for node in nodes:
        name = node.input[0]
        if node.op_type in _WEIGHTED and name not in integer and name in values:
            node.input[0] = copy = f"{name}_branch"
            if copy not in copies:
                copies[copy] = ranges[name]
                model.graph.node.append(helper.make_node("Identity", [name], [copy], copy))
                model.graph.value_info.append(helper.make_value_info(copy, values[name].type))
    return copies


def _around_activations(model: ModelProto, ranges: Ranges) -> Ranges:
    """The ranges, made to hold what each Relu and Clip does.

    The quantizer removes those nodes and leaves their work to the range, but a calibration cache
    has symmetric ranges, and none for a tensor that TensorRT fused away.
    """
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    result = dict(ranges)
    for node in model.graph.node:
        if node.op_type not in ("Relu", "Clip") or node.output[0] not in ranges:
            continue
        bounds = [0.0 if node.op_type == "Relu" else -math.inf, math.inf]
        for index, name in enumerate(node.input[1:]):
            if name:
                known = name in constants
                bounds[index] = numpy_helper.to_array(constants[name]).item() if known else math.nan
        low, high = result.pop(node.output[0])
        if bounds[0] <= 0 <= bounds[1]:  # Every quantized range holds 0.
            result[node.output[0]] = (max(low, bounds[0]), min(high, bounds[1]))
            result.setdefault(node.input[0], (low, high))
    return result


def _untranspose_weights(model: ModelProto) -> None:
    """Give each Gemm that transposes its weight a transposed copy instead.

    The quantizers assume that every reader of a weight takes it the same way round.
    """
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        flag = next((a for a in node.attribute if a.name == "transB" and a.i), None)
        if node.op_type == "Gemm" and flag and node.input[1] in weights:
            name = f"{node.input[1]}_transposed"
            if name not in weights:
                values = numpy_helper.to_array(weights[node.input[1]]).T
                weights[name] = numpy_helper.from_array(values, name)
                model.graph.initializer.append(weights[name])
            node.input[1], flag.i = name, 0
    prune(model)


def _unshare_weights(model: ModelProto, nodes: list[NodeProto]) -> None:
    """Give `nodes` copies of the weights that float nodes read too, such as a tied embedding."""
    names = {node.name for node in nodes}
    shared = {name for node in model.graph.node if node.name not in names for name in node.input}
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in nodes:
        if node.input[1] in shared:
            source, node.input[1] = weights[node.input[1]], f"{node.input[1]}_copy"
            if node.input[1] not in weights:
                copy = weights[node.input[1]] = model.graph.initializer.add()
                copy.CopyFrom(source)
                copy.name = node.input[1]


def _between_convolutions(
    model: ModelProto, weighted: list[NodeProto], ranges: Ranges, keep_float: Collection[str]
) -> list[NodeProto]:
    """The cheap nodes that work only on what quantized convolutions produce or read."""
    convolutions = [node for node in weighted if node.op_type == "Conv"]
    quantized = {name for node in convolutions for name in (node.input[0], node.output[0])}
    found = []
    for node in model.graph.node:
        if node.op_type in _BETWEEN_CONVOLUTIONS and node.name not in keep_float:
            data = node.input[:1] if node.op_type == "Clip" else node.input
            if quantized.issuperset(data) and has_range(ranges, node.output[0]):
                quantized.add(node.output[0])
                found.append(node)
    return found
