"""FP16 and BF16 graphs, by ModelOpt's AutoCast. Without it, FP16 by ONNX Runtime's converter."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir
from onnx import ModelProto, TensorProto, helper, numpy_helper

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import editing, maker
from servetune.backends.onnx.graph import MASK_LEVEL, Ranges
from servetune.backends.onnx.weights import array
from servetune.backends.tensorrt import modelopt

_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_FP16_MAX = 65504.0
# What a mask's "infinity" becomes. Two of them and a score still add up to a finite number,
# and zero times it is zero.
_MASK_VALUES = {"fp16": 30000.0, "bf16": 1e30}


def to_half(
    model: ModelProto, precision: str, ranges: Ranges, keep_fp32: Collection[str]
) -> ModelProto:
    """The model in `precision`. `model` is used up."""
    computes_in = graph.infer_types(model)
    weighted = {computes_in.get(node.output[0]) for node in graph.weighted_nodes(model)}
    weighted |= {
        computes_in.get(node.input[1])
        for node in model.graph.node
        if node.op_type == "DequantizeLinear"
    }
    if weighted & {_TYPES[precision], TensorProto.BFLOAT16}:
        return model  # Its author has chosen what stays in FP32, and AutoCast would undo that.

    peaks = {name: max(map(abs, ends)) for name, ends in ranges.items()}
    peaks |= _soften_masks(model, precision)
    kept = set(keep_fp32)
    if precision == "fp16":
        kept |= _overflowing_nodes(model, peaks)
    # Both copy, check and serialize their input many times, so they get no large weights.
    if modelopt.is_installed():
        converted = _autocast(graph.skeleton(model), precision, kept)
    else:
        converted = _plain_fp16(graph.skeleton(model), kept)
    _restore_weights(converted, model)
    return converted


def _autocast(model: ModelProto, precision: str, kept: set[str]) -> ModelProto:
    from modelopt.onnx.autocast.convert import convert_to_f16

    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It warns the root logger of each integer operator.
    try:
        return convert_to_f16(
            model,
            low_precision_type=precision,
            keep_io_types=True,
            nodes_to_exclude=[f"^{re.escape(name)}$" for name in kept],
        )
    finally:
        logging.disable(silenced)


def _plain_fp16(model: ModelProto, kept: set[str]) -> ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted = ir.from_proto(
        convert_float_to_float16(model, keep_io_types=True, node_block_list=sorted(kept))
    )
    converted.graph.sort()  # its casts come last
    for node in converted.graph:
        # Between two nodes that stay in FP32, it casts to FP16 and back.
        middle = node.inputs[0] if node.op_type == "Cast" else None
        if middle and maker(middle) == "Cast" and middle.dtype == TensorProto.FLOAT16:
            source = middle.producer().inputs[0]
            if node.attributes.get_int("to") == source.dtype == TensorProto.FLOAT:
                node.replace_input_with(0, source)
    return ir.to_proto(converted)


def _constants(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    for inner in graph.all_graphs(model.graph):
        yield from ((tensor.name, tensor) for tensor in inner.initializer)
        for node in inner.node:
            if node.op_type in ("Constant", "ConstantOfShape"):
                for attribute in node.attribute:
                    if attribute.name == "value_float":
                        value = numpy_helper.from_array(np.array(attribute.f, np.float32))
                        attribute.CopyFrom(helper.make_attribute("value", value))
                    if attribute.HasField("t"):
                        yield node.output[0], attribute.t


def _soften_masks(model: ModelProto, precision: str) -> dict[str, float]:
    """Bring the masks' constants into range. Returns the largest other value of each constant."""
    limit = _MASK_VALUES[precision]
    peaks = {}
    for name, tensor in _constants(model):
        if tensor.data_type != TensorProto.FLOAT:
            continue
        values = numpy_helper.to_array(tensor)
        peaks[name] = float(max(-values.min(initial=0), values.max(initial=0)))
        if peaks[name] >= max(MASK_LEVEL, limit):
            masked = np.abs(values) >= max(MASK_LEVEL, limit)
            peaks[name] = float(np.abs(values[~masked]).max(initial=0))
            softened = np.where(masked, np.sign(values) * limit, values).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(softened, tensor.name))
    return peaks


def _overflowing_nodes(model: ModelProto, peaks: dict[str, float]) -> set[str]:
    """The nodes that touch a tensor, other than a mask, of more than half of FP16's range."""
    large = {name for name, peak in peaks.items() if _FP16_MAX / 2 < peak < MASK_LEVEL}
    return {
        node.name for node in model.graph.node if not large.isdisjoint([*node.input, *node.output])
    }


def _restore_weights(converted: ModelProto, source: ModelProto) -> None:
    """Turn the skeleton's extra inputs back into initializers, with their casts applied."""
    weights = {tensor.name: tensor for tensor in source.graph.initializer}
    del converted.graph.value_info[:]
    with editing(converted) as editor:
        for weight in [value for value in editor.graph.inputs if value.name in weights]:
            editor.graph.inputs.remove(weight)
            weight.const_value = ir.from_proto(weights[weight.name])
            for node in weight.consumers():
                cast, to = node.outputs[0], node.attributes.get_int("to")
                if node.op_type == "Cast" and to in graph.FLOATS and node.graph is editor.graph:
                    editor.replace(cast, editor.constant(array(cast), cast.name))
                    editor.graph.remove(node, safe=True)
            if weight.uses() or weight.is_graph_output():
                editor.replace(weight, editor.constant(array(weight), weight.name))
            weight.const_value = None  # It would keep the source in memory.
