"""Adaptive average pooling for inputs of any size, which the tracing exporter lacks."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from onnx import TensorProto

_OPERATORS = [f"aten::adaptive_avg_pool{rank}d" for rank in (1, 2, 3)]


@contextlib.contextmanager
def adaptive_pooling(opset: int) -> Iterator[None]:
    for name in _OPERATORS:
        # Torch 2.4 takes the annotation of a first parameter for a class.
        torch.onnx.register_custom_op_symbolic(name, lambda g, x, size: _pool(g, x, size), opset)
    try:
        yield
    finally:
        for name in _OPERATORS:
            torch.onnx.unregister_custom_op_symbolic(name, opset)


def _pool(g: Any, x: Any, output_size: Any) -> Any:
    helper = importlib.import_module("torch.onnx.symbolic_helper")
    counts, sizes = helper._parse_arg(output_size, "is"), x.type().varyingSizes()
    if sizes is None or len(sizes) == len(counts) + 2:
        if set(counts) == {1}:
            return g.op("GlobalAveragePool", x)
        pairs = list(zip((sizes or ())[2:], counts))
        if pairs and all(size and size % count == 0 for size, count in pairs):
            kernel = [size // count for size, count in pairs]
            return g.op("AveragePool", x, kernel_shape_i=kernel, strides_i=kernel)
    for axis, count in enumerate(counts, -len(counts)):
        x = _pool_axis(g, x, len(sizes), axis, count)
    return x


def _pool_axis(g: Any, x: Any, rank: int, axis: int, count: int) -> Any:
    """A product with the matrix of which positions each bin holds."""

    def constant(value: Any) -> Any:
        return g.op("Constant", value_t=torch.as_tensor(value))

    size = g.op("Gather", g.op("Shape", x), constant(rank + axis))
    positions = g.op("Unsqueeze", g.op("Range", constant(0), size, constant(1)), constant([1]))
    # Position p is in bin b if the spans [p, p + 1) * count and [b, b + 1) * size overlap.
    starts = g.op("Mul", positions, constant(count))
    offset = g.op("Sub", starts, g.op("Mul", constant(torch.arange(count)), size))
    inside = g.op("And", g.op("Less", offset, size), g.op("Greater", offset, constant(-count)))
    ones = g.op("Cast", inside, to_i=TensorProto.FLOAT)
    shares = g.op("CastLike", g.op("Div", ones, g.op("ReduceSum", ones, constant([0]))), x)
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    pooled = g.op("MatMul", g.op("Transpose", x, perm_i=order), shares)
    return g.op("Transpose", pooled, perm_i=order)
