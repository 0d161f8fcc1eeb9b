"""Dynamic INT8 in which no row's scale depends on another's.

ONNX Runtime's own has one scale for a whole tensor, so a row with large activations coarsens the
answers of all that share its batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import helper

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, editing
from servetune.backends.onnx.quantizing import saturates
from servetune.backends.onnx.weights import (
    array,
    is_plain_matrix,
    nothing_to_quantize,
    quantizable_nodes,
)

_Product = Callable[[ir.Value, ir.Value, bool], ir.Value]
"""Of an activation and a weight, which may be stored transposed."""

_DOMAIN = "com.microsoft"
_BLOCKS = 64, 32, 16


def convert_by_row(
    source: Path, target: Path, *, blocks: bool, keep_float: Collection[str] = ()
) -> None:
    """With a scale for each line of an activation, or with `blocks` for each stretch of a line.

    Blocks are several times as exact, and slower. The graph must have opset 18 or later.
    """
    model = graph.load_model(source)
    del model.graph.value_info[:]
    with editing(model, "by_row") as editor:
        nodes = list(filter(_is_plain_product, quantizable_nodes(editor, None, keep_float)))
        if not nodes:
            raise nothing_to_quantize("dynamic int8")
        multiply = (_in_blocks if blocks else _in_lines)(editor)
        for node in nodes:
            editor.before = node
            product = multiply(
                node.inputs[0], node.inputs[1], bool(node.attributes.get_int("transB"))
            )
            if any(node.inputs[2:]):
                product = editor.add("Add", product, node.inputs[2])
            editor.replace(node.outputs[0], product)
    if all(entry.domain != _DOMAIN for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    graph.save_model(model, target)


def _is_plain_product(node: ir.Node) -> bool:
    factors = {node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
    return is_plain_matrix(node) and factors == {1}


def _rounded(values: np.ndarray, axis: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    scales = np.maximum(np.abs(values).max(axis=axis, keepdims=True), 1e-30) / most
    return np.round(values / scales), scales.astype(np.float32).squeeze(axis)


def _in_lines(editor: Editor) -> _Product:
    add, constant = editor.add, editor.constant
    step, zero = constant(np.float32(1 / 127)), constant(np.uint8(128))

    @functools.cache
    def weights(weight: ir.Value, turned: bool) -> tuple[ir.Value, ir.Value]:
        values = array(weight)
        rounded, scales = _rounded(values.T if turned else values, 0, 64 if saturates() else 127)
        return constant(rounded.astype(np.int8)), constant(scales)

    @functools.cache
    def lines(activation: ir.Value) -> tuple[ir.Value, ir.Value]:
        peaks = add("ReduceMax", add("Abs", activation), constant([-1]))
        peaks = add("Add", peaks, constant(np.float32(1e-30)))
        return peaks, add("QuantizeLinear", add("Div", activation, peaks), step, zero)

    def product(activation: ir.Value, weight: ir.Value, turned: bool) -> ir.Value:
        (matrix, scales), (peaks, rounded) = weights(weight, turned), lines(activation)
        inputs = rounded, matrix, step, scales, zero
        return add("Mul", add("MatMulIntegerToFloat", *inputs, domain=_DOMAIN), peaks)

    return product


def _in_blocks(editor: Editor) -> _Product:
    @functools.cache
    def weights(weight: ir.Value, turned: bool, block: int) -> tuple[ir.Value, ir.Value]:
        values = array(weight) if turned else array(weight).T
        values = np.pad(values, ((0, 0), (0, -values.shape[1] % block)))
        rounded, scales = _rounded(values.reshape(len(values), -1, block), 2, 127)
        return editor.constant((rounded + 128).astype(np.uint8)), editor.constant(scales)

    def product(activation: ir.Value, weight: ir.Value, turned: bool) -> ir.Value:
        outer, inner = weight.shape if turned else weight.shape[::-1]
        block = next((size for size in _BLOCKS if inner % size == 0), _BLOCKS[-2])
        # Level 4 has the activations rounded to INT8 too, block by block.
        sizes = {"K": inner, "N": outer, "bits": 8, "block_size": block, "accuracy_level": 4}
        return editor.add(
            "MatMulNBits", activation, *weights(weight, turned, block), domain=_DOMAIN, **sizes
        )

    return product
