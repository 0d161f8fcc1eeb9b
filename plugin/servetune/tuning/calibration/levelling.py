"""Preparing a graph for INT8, where one scale serves all channels of an activation.

Quiet channels are then rounded away. So each is divided by a number, and the weights that read it
are multiplied by the same. Between convolutions that costs nothing when they run, and the bias
takes back the shift that rounding the weights causes. A matrix product needs a `Mul` before it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, editing
from servetune.backends.onnx.graph import Feed
from servetune.backends.onnx.weights import array, is_plain_matrix, quantizable_nodes
from servetune.tuning.calibration.scales import observe
from servetune.versions import zip_equal

_SCALE_FREE = ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Relu")
_CONVOLUTION_STRENGTH, _MATRIX_STRENGTH = 0.35, 0.5
_FLOOR = 0.05  # of the median channel: one that was silent so far may not stay so
_MOST_COPIES = 2  # of a weight: each reader needs its own, and a loop may have hundreds


class _Convolution:
    def __init__(self, node: ir.Node) -> None:
        self.node = node
        weight, groups = array(node.inputs[1]), node.attributes.get_int("group", 1)
        self.weight = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).copy()
        """By group, output channel, input channel and position."""
        self.bias = np.zeros(len(weight), np.float32)
        if any(node.inputs[2:]):
            self.bias += array(node.inputs[2])
        self.input_mean = self.input_peak = np.zeros(0)

    @property
    def _peaks(self) -> np.ndarray:
        return np.maximum(np.abs(self.weight).max(axis=(2, 3), keepdims=True), 1e-20)

    def use_of_inputs(self) -> np.ndarray:
        """For each input channel, the mean square of its weights, each against its own scale."""
        return np.square(self.weight / self._peaks).mean(axis=(1, 3)).ravel()

    def divide_outputs(self, factors: np.ndarray) -> None:
        self.weight /= factors.reshape(len(self.weight), -1, 1, 1)
        self.bias /= factors

    def multiply_inputs(self, factors: np.ndarray) -> None:
        self.weight *= factors.reshape(len(self.weight), 1, -1, 1)
        self.input_mean = self.input_mean / factors

    def round(self, levels: int) -> None:
        step = self._peaks / levels
        error = np.round(self.weight / step) * step - self.weight
        self.weight += error
        means = self.input_mean.reshape(len(error), 1, -1, 1)
        self.bias -= (error * means).sum(axis=(2, 3)).ravel()

    def write(self, editor: Editor) -> None:
        """Under new names, since other nodes may share the old tensors."""
        node, stem = self.node, f"{self.node.outputs[0].name}_balanced"
        weight = self.weight.reshape(node.inputs[1].shape.numpy())
        node.resize_inputs(3)
        node.replace_input_with(1, editor.constant(weight, f"{stem}_weight"))
        node.replace_input_with(2, editor.constant(self.bias, f"{stem}_bias"))


def balance(source: Path, target: Path, feeds: Sequence[Feed], levels: int, threads: int) -> None:
    """Write a float graph whose convolutions have level channels, and weights of `levels` steps."""
    with editing(model := graph.load_model(source)) as editor:
        stored = {v for v in editor.graph.initializers.values() if v.dtype == ir.DataType.FLOAT}
        convolutions = [
            _Convolution(node)
            for node in editor.graph
            if node.op_type == "Conv" and stored.issuperset(filter(None, node.inputs[1:]))
        ]
        _measure(source, convolutions, feeds, threads)
        for makers, readers in _families(editor, convolutions):
            peak = np.max([reader.input_peak for reader in readers], axis=0)
            use = np.sqrt(np.mean([reader.use_of_inputs() for reader in readers], axis=0))
            factors = _factors(peak, use, _CONVOLUTION_STRENGTH)
            for maker in makers:
                maker.divide_outputs(factors)
            for reader in readers:
                reader.multiply_inputs(factors)
        for convolution in convolutions:
            convolution.round(levels)
            convolution.write(editor)
    graph.save_model(model, target)


def _factors(peak: np.ndarray, use: np.ndarray, strength: float) -> np.ndarray:
    """What to divide each channel by, given its size and that of the weights that read it.

    A `strength` of 1 levels the activations, and leaves all of the spread to the weights.
    """
    peak, use = (
        np.maximum(v, max(_FLOOR * np.median(v), 1e-3 * v.max(), 1e-9)) for v in (peak, use)
    )
    factors = peak**strength / use ** (1 - strength)
    return np.asarray(factors / np.median(factors), np.float32)


def _measure(
    source: Path, convolutions: list[_Convolution], feeds: Sequence[Feed], threads: int
) -> None:
    names = [convolution.node.inputs[0].name for convolution in convolutions]
    means, peaks = defaultdict(list), defaultdict(list)
    for name, value in observe(source, feeds, threads, lambda _: names):
        flat = value.reshape(*value.shape[:2], -1)
        means[name].append(flat.mean(axis=(0, 2)))
        peaks[name].extend(np.abs(flat).max(axis=2))
    for convolution, name in zip_equal(convolutions, names):
        convolution.input_mean = np.mean(means[name], axis=0)
        convolution.input_peak = np.sqrt(np.mean(np.square(peaks[name]), axis=0))


def _families(
    editor: Editor, convolutions: list[_Convolution]
) -> Iterator[tuple[list[_Convolution], list[_Convolution]]]:
    """Who makes and who reads each set of tensors that must be scaled together, and can be."""
    if editor.has_branches():
        return
    main, ours = editor.graph, {convolution.node for convolution in convolutions}
    family: dict[ir.Value, set[ir.Value]] = {}
    fixed = {*main.inputs, *main.outputs, *main.initializers.values()}
    for node in main:
        if node.op_type in _SCALE_FREE:
            joined = set().union(*(family.get(v, {v}) for v in (*node.inputs, node.outputs[0])))
            family |= dict.fromkeys(joined, joined)
        elif node not in ours:
            fixed.update(node.outputs, () if node.op_type == "Shape" else node.inputs)
    made = sorted((node.outputs[0] for node in ours), key=lambda value: value.name)
    for values in dict.fromkeys(frozenset(family.get(value, {value})) for value in made):
        makers = [c for c in convolutions if c.node.outputs[0] in values]
        readers = [c for c in convolutions if c.node.inputs[0] in values]
        widths = {len(c.bias) for c in makers} | {len(c.input_mean) for c in readers}
        if readers and len(widths) == 1 and fixed.isdisjoint(values):
            yield makers, readers


def smooth(source: Path, target: Path, feeds: Sequence[Feed], threads: int) -> None:
    """Write a float graph that gives the same answers, with level inputs to its weights."""
    with editing(model := graph.load_model(source)) as editor:
        nodes = quantizable_nodes(editor, None, ())
        readers, uses = defaultdict(list), Counter(node.inputs[1] for node in nodes)
        for node in nodes:
            if is_plain_matrix(node) and uses[node.inputs[1]] <= _MOST_COPIES:
                readers[node.inputs[0].name].append(node)
        for name, peak in _peaks(source, list(readers), feeds, threads).items():
            _level(editor, readers[name], peak)
    graph.save_model(model, target)


def _level(editor: Editor, readers: list[ir.Node], peak: np.ndarray) -> None:
    matrices = [_turned(array(node.inputs[1]), node) for node in readers]
    sizes = np.abs(np.hstack(matrices))
    use = np.sqrt(np.square(sizes / np.maximum(sizes.max(axis=0), 1e-20)).mean(axis=1))
    factors = _factors(peak, use, _MATRIX_STRENGTH)
    editor.before, value = readers[0], readers[0].inputs[0]
    inverse = editor.constant(1 / factors, f"{value.name}_smoothing")
    smoothed = editor.add("Mul", value, inverse, name=f"{value.name}_smoothed")
    for node, matrix in zip_equal(readers, matrices):
        # Under a new name, since other nodes may share the old tensor.
        name = f"{node.outputs[0].name}_smoothed_weight"
        node.replace_input_with(0, smoothed)
        node.replace_input_with(1, editor.constant(_turned(matrix * factors[:, None], node), name))


def _turned(weight: np.ndarray, node: ir.Node) -> np.ndarray:
    """From the form that the node stores to one with a row for each input channel, and back."""
    return weight.T if node.attributes.get_int("transB") else weight


def _peaks(
    source: Path, names: list[str], feeds: Sequence[Feed], threads: int
) -> dict[str, np.ndarray]:
    """The largest size in each channel of each tensor that holds data."""

    def largest(editor: Editor, value: ir.Value) -> ir.Value:
        sizes = editor.add("Abs", editor.add("Flatten", value, axis=-1))
        return editor.add("ReduceMax", sizes, editor.constant([0]), keepdims=0)  # takes opset 18

    peaks: dict[str, np.ndarray] = {}
    for name, peak in observe(source, feeds, threads, lambda _: names, largest):
        if 0 <= peak.max() < graph.MASK_LEVEL:
            peaks[name] = np.maximum(peak, peaks.get(name, peak))
    return peaks
