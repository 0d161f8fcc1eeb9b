"""Which nodes of a graph can be quantized, and their weights in the form that quantizers need."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir
from onnx import ModelProto

from servetune.backends.onnx.editing import Editor, maker
from servetune.backends.onnx.graph import FLOATS, MASK_LEVEL, Ranges, weighted_nodes
from servetune.errors import ServeTuneError


def quantizable_nodes(
    editor: Editor, ranges: Ranges | None, keep_float: Collection[str]
) -> list[ir.Node]:
    """The weighted nodes that are not kept in float and, given `ranges`, have a usable one.

    This must be the first edit. It makes the weight of each an initializer.
    """
    model, main = editor.proto, editor.graph
    check_node_names(model, keep_float)
    if any(node.op_type.endswith("uantizeLinear") for node in model.graph.node):
        raise ServeTuneError(
            "The model is already quantized, but a float model is expected. "
            "Give the float model, or build this one as it is with precision fp32."
        )
    for value in [value for value in main.inputs if value.is_initializer()]:
        main.inputs.remove(value)  # Old exporters list the weights as inputs.
    model.ir_version = max(model.ir_version, 4)
    weighted = {node.name for node in weighted_nodes(model)}
    for node in main:
        if node.name in weighted and not node.inputs[1].is_initializer():
            swap_weight(editor, node, "folded")
    editor.prune()
    return [
        node
        for node in main
        if node.name in weighted
        and node.name not in keep_float
        and node.inputs[1].dtype in FLOATS
        and len(node.inputs[1].shape) > 1
        and (ranges is None or has_range(ranges, node.inputs[0].name))
    ]


def swap_weight(
    editor: Editor,
    node: ir.Node,
    suffix: str,
    change: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> None:
    """Give the node a changed copy of its weight. There is one copy for each `suffix`."""
    name, stored = f"{node.inputs[1].name}_{suffix}", editor.graph.initializers
    if name not in stored:
        editor.constant(change(array(node.inputs[1])), name)
    node.replace_input_with(1, stored[name])


def array(value: ir.Value) -> np.ndarray:
    """The values of an initializer or a Constant, which may have been cast or transposed."""
    if maker(value) not in ("Cast", "Identity", "Transpose"):
        return ir.convenience.get_const_tensor(value).numpy()
    source, attributes = array(value.producer().inputs[0]), value.producer().attributes
    if maker(value) == "Cast":
        return source.astype(ir.DataType(attributes.get_int("to")).numpy())
    return source.transpose(attributes.get_ints("perm")) if maker(value) == "Transpose" else source


def is_plain_matrix(node: ir.Node) -> bool:
    """Whether the node multiplies the lines of its input, as they lie, by an FP32 matrix."""
    is_matrix = node.inputs[1].dtype == ir.DataType.FLOAT and len(node.inputs[1].shape) == 2
    return is_matrix and not node.attributes.get_int("transA")


def has_range(ranges: Ranges, tensor: str) -> bool:
    """Whether the tensor was calibrated and holds data, not the huge values of a mask."""
    return tensor in ranges and all(abs(end) < MASK_LEVEL for end in ranges[tensor])


def check_node_names(model: ModelProto, names: Collection[str]) -> None:
    """Raise unless the graph has a node of each name."""
    if unknown := set(names) - {node.name for node in model.graph.node}:
        raise ServeTuneError(
            f"keep_float names {min(unknown)!r}, but the model has no such node. "
            "Use the names of its nodes, not of its tensors."
        )


def not_float32(model: ModelProto) -> str | None:
    """Why no CPU backend can quantize it, if all its matrices are of another type."""
    kinds = {t.data_type for t in model.graph.initializer if t.data_type in FLOATS and t.dims[1:]}
    if not kinds or ir.DataType.FLOAT in kinds:
        return None
    name = ir.DataType(min(kinds)).numpy().name
    return f"the weights are {name}, and only float32 is quantized; convert the model with .float()"


def nothing_to_quantize(precision: str) -> ServeTuneError:
    """The error for a graph that would come out of quantization unchanged."""
    return ServeTuneError(
        f"Nothing in the model can be quantized to {precision}: that takes a MatMul, Gemm or Conv "
        "with a constant weight and a calibrated input. Check that the calibration is this "
        "model's, or choose a float precision."
    )
