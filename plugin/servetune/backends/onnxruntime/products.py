"""Ways to multiply an activation by a matrix in INT8, with scales found as the engine runs."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from servetune.backends.onnx.editing import Editor
from servetune.backends.onnx.session import saturates
from servetune.backends.onnx.weights import array

Product = Callable[[ir.Value, ir.Value, bool], ir.Value]
"""Of an activation and a weight, which may be stored transposed."""

DOMAIN = "com.microsoft"

_BLOCKS = 64, 32, 16
_STEPS = 127
_LEAST_VOCABULARY = 8192
_REFINED = 64  # scores. `generate` samples among the best 50 by default


def _rounded(values: np.ndarray, axis: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    scales = np.maximum(np.abs(values).max(axis=axis, keepdims=True), 1e-30) / most
    return np.round(values / scales), scales.astype(np.float32).squeeze(axis)


def _by_column(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rounded, scales = _rounded(values, 0, 64 if saturates() else _STEPS)
    return rounded.astype(np.int8), scales


def _matrix(weight: ir.Value, turned: bool) -> np.ndarray:
    return array(weight).T if turned else array(weight)


class _Lines:
    """An activation's lines, each divided by its largest value."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._step = editor.constant(np.float32(1 / _STEPS))
        self._zero = editor.constant(np.uint8(128))
        self.of = functools.cache(self._of)

    def _of(self, activation: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        """The largest values, the quotients, and those in 8 bits."""
        add, constant = self._editor.add, self._editor.constant
        peaks = add("ReduceMax", add("Abs", activation), constant([-1]))
        peaks = add("Add", peaks, constant(np.float32(1e-30)))
        quotients = add("Div", activation, peaks)
        return peaks, quotients, self.round(quotients)

    def round(self, values: ir.Value) -> ir.Value:
        return self._editor.add("QuantizeLinear", values, self._step, self._zero)

    def times(self, rounded: ir.Value, matrix: ir.Value, scales: ir.Value) -> ir.Value:
        inputs = rounded, matrix, self._step, scales, self._zero
        return self._editor.add("MatMulIntegerToFloat", *inputs, domain=DOMAIN)


def in_lines(editor: Editor) -> Product:
    """With a scale for each line of the activation."""
    lines = _Lines(editor)

    @functools.cache
    def weights(weight: ir.Value, turned: bool) -> list[ir.Value]:
        return [*map(editor.constant, _by_column(_matrix(weight, turned)))]

    def product(activation: ir.Value, weight: ir.Value, turned: bool) -> ir.Value:
        peaks, _, rounded = lines.of(activation)
        return editor.add("Mul", lines.times(rounded, *weights(weight, turned)), peaks)

    return product


def in_blocks(editor: Editor) -> Product:
    """With a scale for each stretch of a line: several times as exact, and slower."""

    @functools.cache
    def weights(weight: ir.Value, turned: bool, block: int) -> tuple[ir.Value, ir.Value]:
        values = _matrix(weight, turned).T
        values = np.pad(values, ((0, 0), (0, -values.shape[1] % block)))
        rounded, scales = _rounded(values.reshape(len(values), -1, block), 2, _STEPS)
        return editor.constant((rounded + 128).astype(np.uint8)), editor.constant(scales)

    def product(activation: ir.Value, weight: ir.Value, turned: bool) -> ir.Value:
        outer, inner = weight.shape if turned else weight.shape[::-1]
        block = next((size for size in _BLOCKS if inner % size == 0), _BLOCKS[-2])
        # Level 4 has the activations rounded to INT8 too, block by block.
        sizes = {"K": inner, "N": outer, "bits": 8, "block_size": block, "accuracy_level": 4}
        return editor.add(
            "MatMulNBits", activation, *weights(weight, turned, block), domain=DOMAIN, **sizes
        )

    return product


def in_pairs(editor: Editor) -> Product:
    """Each number is two of 8 bits: itself rounded, and what the rounding left over.

    That is three times the arithmetic of `in_lines`, but half the bytes of float, and a product
    of few lines waits only for its bytes. Of a vocabulary's scores only the best decide anything,
    so only they get the second half of their weights.
    """
    add, constant, lines = editor.add, editor.constant, _Lines(editor)
    steps, finer = constant(np.float32(_STEPS)), constant(np.float32(1 / (2 * _STEPS)))

    @functools.cache
    def halves(quotients: ir.Value) -> ir.Value:
        """Along a new first axis, so that one pass over a matrix serves both."""
        exact = add("Mul", add("Unsqueeze", quotients, constant([0])), steps)
        coarse = add("Round", exact)
        rest = add("Sub", exact, coarse)
        return lines.round(add("Concat", add("Div", coarse, steps), add("Add", rest, rest), axis=0))

    @functools.cache
    def weights(weight: ir.Value, turned: bool) -> tuple[list[ir.Value], list[ir.Value], bool]:
        values = _matrix(weight, turned)
        coarse, scales = _by_column(values)
        fine, fine_scales = _by_column(values - coarse * scales)
        is_vocabulary = values.shape[1] >= max(_LEAST_VOCABULARY, 8 * len(values))
        second = fine.T if is_vocabulary else fine, fine_scales
        return [*map(constant, (coarse, scales))], [*map(constant, second)], is_vocabulary

    def refined(scores: ir.Value, line: ir.Value, rows: ir.Value, scales: ir.Value) -> ir.Value:
        best = editor.add_many("TopK", 2, scores, constant([_REFINED]), sorted=0)[1]
        chosen = add("Cast", add("Gather", rows, best), to=ir.DataType.FLOAT)
        terms = add("Mul", chosen, add("Unsqueeze", line, constant([-2])))
        sums = add("ReduceSum", terms, constant([-1]), keepdims=0)
        rest = add("Mul", sums, add("Gather", scales, best))
        return add("ScatterElements", scores, best, rest, axis=-1, reduction="add")

    def product(activation: ir.Value, weight: ir.Value, turned: bool) -> ir.Value:
        peaks, quotients, rounded = lines.of(activation)
        first, second, is_vocabulary = weights(weight, turned)
        both = lines.times(halves(quotients), *first)
        coarse, fine = (add("Gather", both, constant(half)) for half in (0, 1))
        result = add("Add", coarse, add("Mul", fine, finer))
        if is_vocabulary:
            return add("Mul", refined(result, quotients, *second), peaks)
        return add("Mul", add("Add", result, lines.times(rounded, *second)), peaks)

    return product
