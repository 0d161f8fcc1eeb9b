"""From a float ONNX graph to OpenVINO's format, with the precision written into it."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir

from servetune.backends.interface import Order
from servetune.backends.onnx import graph, quantizing, weights
from servetune.backends.onnx.editing import editing, maker
from servetune.backends.onnx.saturation import add_guard
from servetune.backends.openvino.engine import NAMES
from servetune.backends.openvino.library import core, has_bf16, openvino
from servetune.errors import ServeTuneError, one_line

_PER_CHANNEL_OPSET = 13
_NEED_ALL_BITS = ("BitShift", "CumProd", "Div", "MatMul", "Mod", "Mul", "Pow", "ReduceProd")


def convert(order: Order) -> None:
    source, target, spared = order.source, order.converted, order.recipe.keep_float
    if order.ranges is not None:
        quantizing.convert(source, target, "int8", ranges=order.ranges, keep_float=spared)
        if not order.options:
            add_guard(target, fused=True)
    elif order.recipe.quantized:
        _round_weights(source, target, spared)
    elif spared or not has_bf16():
        lack = "can keep no node in FP32" if spared else "needs a CPU with AVX-512 BF16"
        raise ServeTuneError(f"OpenVINO's bf16 {lack}. Choose int8, or the onnxruntime backend.")
    else:
        graph.copy_model(source, target)
    _save(target, order.engine)


def needs_64_bits(source: Path) -> bool:
    """Whether the graph does to its inputs' values what 32 bits would get wrong on rare ones."""
    model = graph.load_model(source, weights=False)
    graph.infer_types(model)
    with editing(model) as editor:
        varying = editor.varying(unless=("Shape", "Size"))
        if any(value.dtype == ir.DataType.DOUBLE for value in varying):
            return True
        nodes = editor.graph.all_nodes()
        return any(
            _may_wrap(n) for n in nodes if n.graph is not editor.graph or n.outputs[0] in varying
        )


def _may_wrap(node: ir.Node) -> bool:
    """A type that is not known counts as an integer. A product with a flag cannot grow."""
    if node.outputs[0].dtype not in (
        None,
        ir.DataType.INT64,
        ir.DataType.UINT64,
        ir.DataType.INT32,
    ):
        return False
    if node.op_type == "Cast":
        return node.inputs[0].dtype in graph.FLOATS
    casts = (value.producer() for value in node.inputs if maker(value) == "Cast")
    by_flag = any(cast.inputs[0].dtype == ir.DataType.BOOL for cast in casts)
    return node.op_type in _NEED_ALL_BITS and not (node.op_type == "Mul" and by_flag)


def _round_weights(source: Path, target: Path, keep_float: Collection[str]) -> None:
    """Matrices in 8 bits, with a scale and a zero for each output. Activations stay in float."""
    model = graph.load_model(source)
    graph.raise_opset(model, _PER_CHANNEL_OPSET)
    with editing(model, "rounded") as editor:

        @functools.cache
        def rounded(weight: ir.Value, axis: int) -> ir.Value:
            values = weights.array(weight)
            low = np.minimum(values.min(axis=1 - axis, keepdims=True), 0)
            high = np.maximum(values.max(axis=1 - axis, keepdims=True), 0)
            scale = np.maximum(high - low, np.float32(1e-30)) / 255
            zero = np.round(-low / scale)
            steps = np.clip(np.round(values / scale) + zero, 0, 255).astype(np.uint8)
            parts = map(editor.constant, (steps, scale.ravel(), zero.astype(np.uint8).ravel()))
            return editor.add("DequantizeLinear", *parts, axis=axis)

        nodes = weights.quantizable_nodes(editor, None, keep_float)
        if not (products := list(filter(weights.is_plain_matrix, nodes))):
            raise weights.nothing_to_quantize("int8 weights")
        for node in products:
            editor.before = node
            axis = 0 if node.attributes.get_int("transB") else 1
            node.replace_input_with(1, rounded(node.inputs[1], axis))
    graph.save_model(model, target)


def _save(source: Path, engine: Path) -> None:
    stated = graph.load_model(source, weights=False)
    names = [[spec.name for spec in side(stated)] for side in (graph.inputs, graph.outputs)]
    if engine.suffix != ".xml":
        raise ServeTuneError(f"{engine.name} cannot hold OpenVINO's format. End its name in .xml.")
    try:
        model = core().read_model(source)
        model.set_rt_info(json.dumps(names), NAMES)
        openvino().save_model(model, engine, compress_to_fp16=False)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[-200:] or one_line(error)
        raise ServeTuneError(
            f"OpenVINO cannot read the graph ({cause}). Use the onnxruntime backend."
        ) from error
