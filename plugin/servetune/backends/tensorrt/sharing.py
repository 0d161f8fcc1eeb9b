"""Weights that several plans share: taken out of the graph, and given to each plan as inputs.

Only matrices and lookup tables are taken. TensorRT reads those as they lie, whereas it would
rearrange a convolution's filters on every call.
"""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import safetensors.numpy
from onnx import ModelProto, TensorProto, helper, numpy_helper

from servetune.backends.onnx import graph

_READ_AS_THEY_LIE = {("MatMul", 1), ("Gemm", 1), ("Gather", 0)}
_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)  # it would narrow a DOUBLE
_FEWEST_VALUES = 1024


def share_weights(source: Path, target: Path, weights: Path) -> None:
    """Write the graph, with the weights as its last inputs, and if any, a file of their bytes."""
    model = graph.load_model(source)
    taken = {}
    for tensor in _shareable(model):
        taken[tensor.name] = numpy_helper.to_array(tensor).reshape(-1).view(np.uint8)
        value = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(value)
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name in taken:
            del model.graph.initializer[index]
    if taken:
        safetensors.numpy.save_file(taken, weights)
    graph.save_model(model, target)


def _shareable(model: ModelProto) -> list[TensorProto]:
    main = model.graph
    bound = {value.name for value in (*main.input, *main.output)}
    for inner in graph.all_graphs(main):
        for node in inner.node:
            for place, name in enumerate(node.input):
                if inner is not main or (node.op_type, place) not in _READ_AS_THEY_LIE:
                    bound.add(name)
    read = {name for node in main.node for name in node.input} - bound
    return [
        tensor
        for tensor in main.initializer
        if tensor.name in read
        and tensor.data_type in _TYPES
        and len(tensor.dims) == 2
        and math.prod(tensor.dims) >= _FEWEST_VALUES
    ]
