"""Which nodes of a graph can be quantized, and their weights in the form that quantizers need."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from servetune.backends.onnx.graph import FLOATS, MASK_LEVEL, Ranges, all_graphs, weighted_nodes
from servetune.errors import ServeTuneError


def quantizable_nodes(
    model: ModelProto, ranges: Ranges | None, keep_float: Collection[str]
) -> list[NodeProto]:
    """The weighted nodes that are not kept in float and, given `ranges`, have a usable one.

    Changes `model` so that the weight of each is an initializer.
    """
    check_node_names(model, keep_float)
    if any(node.op_type.endswith("uantizeLinear") for node in model.graph.node):
        raise ServeTuneError(
            "The model is already quantized, but a float model is expected. "
            "Give the float model, or build this one as it is with precision fp32."
        )
    _fold_weights(model)
    weights = {
        tensor.name
        for tensor in model.graph.initializer
        if tensor.data_type in FLOATS and len(tensor.dims) > 1
    }
    return [
        node
        for node in weighted_nodes(model)
        if node.input[1] in weights
        and node.name not in keep_float
        and (ranges is None or has_range(ranges, node.input[0]))
    ]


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


def nothing_to_quantize(precision: str) -> ServeTuneError:
    """The error for a graph that would come out of quantization unchanged."""
    return ServeTuneError(
        f"Nothing in the model can be quantized to {precision}: that takes a MatMul, Gemm or Conv "
        "with a constant weight and a calibrated input. Check that the calibration is this "
        "model's, or choose a float precision."
    )


def prune(model: ModelProto) -> None:
    """Remove the nodes and initializers that no output depends on."""
    graph = model.graph
    needed = {value.name for value in graph.output}
    for inner in list(all_graphs(graph))[1:]:
        needed.update(name for node in inner.node for name in node.input)
        needed.update(value.name for value in inner.output)
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(filter(None, graph.node[index].output)):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def _fold_weights(model: ModelProto) -> None:
    """Compute ahead the weights that are a Constant, or a transposed or cast initializer."""
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in stored:  # Old exporters list the weights as inputs.
            del graph.input[index]
    model.ir_version = max(model.ir_version, 4)

    def value(name: str) -> np.ndarray:
        if name in stored:
            return numpy_helper.to_array(stored[name])
        node = producers[name]
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if node.op_type == "Constant":
            (constant,) = attributes.values()
            return numpy_helper.to_array(constant) if "value" in attributes else np.array(constant)
        source = value(node.input[0])
        if node.op_type == "Cast":
            return source.astype(helper.tensor_dtype_to_np_dtype(attributes["to"]))
        return source.transpose(attributes.get("perm")) if node.op_type == "Transpose" else source

    for node in weighted_nodes(model):
        if node.input[1] not in stored:
            name = f"{node.input[1]}_folded"
            if name not in stored:
                stored[name] = numpy_helper.from_array(value(node.input[1]), name)
                graph.initializer.append(stored[name])
            node.input[1] = name
    prune(model)
