"""One more output of a quantized graph, which says how much of each activation was clipped.

Some clipping is usual: calibration leaves out rare peaks. So the measure is not the highest peak,
but the mean over the channels of how far each one's peak passes the end of the range, in units of
the scale. An input of another kind than the calibration's saturates many channels at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from servetune.backends import SATURATION
from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, dims, editing, maker
from servetune.errors import ServeTuneError
from servetune.versions import zip_equal

_ENDS: dict[int, tuple[int, int]] = {
    TensorProto.UINT8: (0, 255),
    TensorProto.INT8: (-128, 127),
    TensorProto.FLOAT8E4M3FN: (-448, 448),
}
_GIVE_FLOATS = ("MatMul", "Gemm", "Identity")
_KEEP_RANGE = ("MaxPool",)
_STRIDE = 7


def add_guard(path: Path, fused: bool) -> None:
    """Rewrite a graph of opset 18 or later in place. Its external weights stay where they are.

    With `fused`, a tensor between two integer operators is looked at in its quantized form, since
    asking for its floats would part them. There, being at an end counts as half a step past it.
    """
    model = graph.load_model(path, weights=False)
    stated = list(model.graph.value_info)
    graph.infer_types(model)
    with editing(model, SATURATION) as editor:
        ir.external_data.set_base_dir(editor.graph, path.parent)
        varying = editor.varying()
        nodes = [
            n for n in editor.graph if n.op_type == "QuantizeLinear" and n.inputs[0] in varying
        ]
        watched = [entry for node in nodes for entry in _watch(editor, node, fused)]
        if not watched:
            return
        means, ends, steps = zip_equal(*watched)
        past = editor.add(
            "Sub", editor.add("Concat", *means, axis=0), editor.constant(np.array(ends, np.float32))
        )
        result = editor.add("Div", past, editor.constant(np.array(steps, np.float32)))
        result.name, result.dtype, result.shape = (
            SATURATION,
            ir.DataType.FLOAT,
            ir.Shape([len(means)]),
        )
        editor.graph.outputs.append(result)
    del model.graph.value_info[:]
    model.graph.value_info.extend(stated)
    path.write_bytes(model.SerializeToString())


def _watch(editor: Editor, node: ir.Node, fused: bool) -> Iterator[tuple[ir.Value, float, float]]:
    """For each end of a quantizer's range: the mean peak, the end, and the step that passes it."""
    add, tensor, source = editor.add, node.inputs[0], maker(node.inputs[0])
    scale, zero = map(_constant, node.inputs[1:3])
    step, origin = (constant.numpy().astype(np.float64).item() for constant in (scale, zero))
    low, high = _ENDS[zero.dtype]
    rank = len(dims(tensor))
    integer = source and any(maker(v) == "DequantizeLinear" for v in tensor.producer().inputs[:1])
    if fused and integer and source not in _GIVE_FLOATS:
        if source in _KEEP_RANGE:
            return
        tensor, ends = node.outputs[0], [(high - 0.5, 1.0)]
        ends += [(low + 0.5, -1.0)] if origin != low else []  # else that end does a Relu
    else:
        ends = [((high + 0.5 - origin) * step, step), ((low - 0.5 - origin) * step, -step)]
        ends = ends[:1] if source == "Relu" else ends
    users = {user.op_type for reader in node.successors() for user in reader.successors()}
    if rank < 3 or users & {"MatMul", "Gemm"}:
        tensor, rank = add("Flatten", tensor, axis=-1), 2
    axes = editor.constant(np.array([0, *range(2, rank)], np.int64))
    for end, unit in ends:
        reduce, bound = ("ReduceMax", "Max") if unit > 0 else ("ReduceMin", "Min")
        pooled, whole = tensor is node.outputs[0], unit > 0 and "Conv" in users
        values = _pooled(editor, tensor, rank - 2, whole) if pooled else tensor
        peaks = add("Cast", add(reduce, values, axes, keepdims=0), to=TensorProto.FLOAT)
        yield add("ReduceMean", add(bound, peaks, editor.constant(np.float32(end)))), end, unit


def _pooled(editor: Editor, tensor: ir.Value, axes: int, whole: bool) -> ir.Value:
    """Reducing bytes takes ONNX Runtime as long as convolving them, and pooling does not.

    The peaks of what a convolution reads are found `whole`, and others on a grid of positions.
    """
    kernel, padding = (_STRIDE, "SAME_UPPER") if whole else (1, "VALID")
    return editor.add(
        "MaxPool", tensor, auto_pad=padding, kernel_shape=[kernel] * axes, strides=[_STRIDE] * axes
    )


def _constant(value: ir.Value) -> ir.TensorProtocol:
    if maker(value) in ("Cast", "Identity"):
        return _constant(value.producer().inputs[0])
    if (tensor := ir.convenience.get_const_tensor(value)) is None:
        raise ServeTuneError(f"the scale {value.name} is not a constant, so it cannot be guarded")
    return tensor
