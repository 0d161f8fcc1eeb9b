"""Dynamic INT8 in which no row's scale depends on another's.

ONNX Runtime's own has one scale for a whole tensor, so a row with large activations coarsens the
answers of all that share its batch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from servetune.backends.onnx import graph
from servetune.backends.onnx.quantizing import saturates
from servetune.backends.onnx.weights import nothing_to_quantize, prune, quantizable_nodes

_DOMAIN = "com.microsoft"
_BLOCKS = 64, 32, 16


def convert_by_row(
    source: Path, target: Path, *, blocks: bool, keep_float: Collection[str] = ()
) -> None:
    """With a scale for each line of an activation, or with `blocks` for each stretch of a line.

    Blocks are several times as exact, and slower. The graph must have opset 18 or later.
    """
    model = graph.load_model(source)
    nodes = quantizable_nodes(model, None, keep_float)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    chosen = {node.name for node in nodes if _is_plain_product(node, stored[node.input[1]])}
    if not chosen:
        raise nothing_to_quantize("dynamic int8")
    writer = _Writer(model)
    for node in model.graph.node:
        if node.name not in chosen:
            writer.nodes.append(node)
            continue
        weight, turned = stored[node.input[1]], graph.integer(node, "transB")
        product = (writer.in_blocks if blocks else writer.in_lines)(node, weight, bool(turned))
        if any(node.input[2:]):
            writer.add("Add", product, node.input[2])
        writer.nodes[-1].output[0] = node.output[0]
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(writer.nodes)
    if all(entry.domain != _DOMAIN for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    prune(model)
    graph.save_model(model, target)


def _is_plain_product(node: NodeProto, weight: TensorProto) -> bool:
    factors = [a.f for a in node.attribute if a.name in ("alpha", "beta")]
    is_matrix = weight.data_type == TensorProto.FLOAT and len(weight.dims) == 2
    return is_matrix and not graph.integer(node, "transA") and all(f == 1 for f in factors)


def _rounded(values: np.ndarray, axis: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    scales = np.maximum(np.abs(values).max(axis=axis, keepdims=True), 1e-30) / most
    return np.round(values / scales), scales.astype(np.float32).squeeze(axis)


class _Writer:
    def __init__(self, model: ModelProto) -> None:
        self.nodes: list[NodeProto] = []
        self._initializers = model.graph.initializer
        self._made: dict[object, list[str]] = {}

    def in_lines(self, node: NodeProto, weight: TensorProto, turned: bool) -> str:
        def weights() -> Iterator[str]:
            values = numpy_helper.to_array(weight)
            rounded, scales = _rounded(
                values.T if turned else values, 0, 64 if saturates() else 127
            )
            return map(self._put, (rounded.astype(np.int8), scales))

        def lines() -> Iterator[str]:
            peaks = self.add("ReduceMax", self.add("Abs", node.input[0]), self._put([-1]))
            peaks = self.add("Add", peaks, self._put(np.float32(1e-30)))
            yield peaks
            yield self.add("QuantizeLinear", self.add("Div", node.input[0], peaks), step, zero)

        grid = np.float32(1 / 127), np.uint8(128)
        step, zero = self._once("grid", lambda: map(self._put, grid))
        matrix, scales = self._once((weight.name, turned), weights)
        peaks, rounded = self._once(node.input[0], lines)
        inputs = rounded, matrix, step, scales, zero
        return self.add("Mul", self.add("MatMulIntegerToFloat", *inputs, domain=_DOMAIN), peaks)

    def in_blocks(self, node: NodeProto, weight: TensorProto, turned: bool) -> str:
        outer, inner = weight.dims if turned else weight.dims[::-1]
        block = next((size for size in _BLOCKS if inner % size == 0), _BLOCKS[-2])

        def weights() -> Iterator[str]:
            values = numpy_helper.to_array(weight)
            values = np.pad(values if turned else values.T, ((0, 0), (0, -inner % block)))
            rounded, scales = _rounded(values.reshape(outer, -1, block), 2, 127)
            return map(self._put, ((rounded + 128).astype(np.uint8), scales))

        inputs = node.input[0], *self._once((weight.name, turned), weights)
        # Level 4 has the activations rounded to INT8 too, block by block.
        sizes = {"K": inner, "N": outer, "bits": 8, "block_size": block, "accuracy_level": 4}
        return self.add("MatMulNBits", *inputs, domain=_DOMAIN, **sizes)

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"by_row_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def _put(self, value: Any) -> str:
        name = f"by_row_constant_{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(np.array(value), name))
        return name

    def _once(self, key: object, make: Callable[[], Iterator[str]]) -> list[str]:
        if key not in self._made:
            self._made[key] = list(make())
        return self._made[key]
