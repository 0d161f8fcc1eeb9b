"""Preparing convolutions for INT8, at no cost when they run.

One scale serves all channels of an activation, so quiet channels are rounded away. A channel can
be divided by any positive number where it is made, if it is multiplied again where it is read.
And rounding the weights shifts each output's mean, which the bias can take back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from servetune.backends.onnx import graph
from servetune.backends.onnx.graph import Feed
from servetune.backends.onnx.weights import prune
from servetune.tuning.calibration.scales import activations

_SCALE_FREE = ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Relu")
_STRENGTH = 0.35
_FLOOR = 0.05  # of the median channel: one that was silent so far may not stay so
_MOST_BATCHES = 64


class _Convolution:
    def __init__(self, node: NodeProto, stored: dict[str, TensorProto]) -> None:
        self.node = node
        weight = numpy_helper.to_array(stored[node.input[1]])
        groups = graph.integer(node, "group", 1)
        self._shape = weight.shape
        self.weight = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).copy()
        """By group, output channel, input channel and position."""
        self.bias = np.zeros(len(weight), np.float32)
        if any(node.input[2:]):
            self.bias += numpy_helper.to_array(stored[node.input[2]])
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

    def write(self, model: ModelProto) -> None:
        """Under new names, since other nodes may share the old tensors."""
        names = [f"{self.node.output[0]}_balanced_{part}" for part in ("weight", "bias")]
        values = self.weight.reshape(self._shape), self.bias
        model.graph.initializer.extend(map(numpy_helper.from_array, values, names))
        self.node.input[1:] = names


def balance(source: Path, target: Path, feeds: Sequence[Feed], levels: int, threads: int) -> None:
    """Write a float graph whose convolutions have level channels, and weights of `levels` steps."""
    model = graph.load_model(source)
    stored = {t.name: t for t in model.graph.initializer if t.data_type == TensorProto.FLOAT}
    convolutions = [
        _Convolution(node, stored)
        for node in model.graph.node
        if node.op_type == "Conv" and all(name in stored for name in node.input[1:] if name)
    ]
    _measure(source, convolutions, feeds[:_MOST_BATCHES], threads)
    for makers, readers in _families(model, convolutions):
        peak = np.max([reader.input_peak for reader in readers], axis=0)
        use = np.sqrt(np.mean([reader.use_of_inputs() for reader in readers], axis=0))
        factors = levelling_factors(peak, use, _STRENGTH)
        for maker in makers:
            maker.divide_outputs(factors)
        for reader in readers:
            reader.multiply_inputs(factors)
    for convolution in convolutions:
        convolution.round(levels)
        convolution.write(model)
    prune(model)
    graph.save_model(model, target)


def levelling_factors(peak: np.ndarray, use: np.ndarray, strength: float) -> np.ndarray:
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
    names = list(dict.fromkeys(convolution.node.input[0] for convolution in convolutions))
    means, peaks = defaultdict(list), defaultdict(list)
    for values in activations(source, names, feeds, threads) if names else ():
        for name, value in zip(names, values, strict=True):
            flat = value.reshape(*value.shape[:2], -1)
            means[name].append(flat.mean(axis=(0, 2)))
            peaks[name].extend(np.abs(flat).max(axis=2))
    for convolution in convolutions:
        name = convolution.node.input[0]
        convolution.input_mean = np.mean(means[name], axis=0)
        convolution.input_peak = np.sqrt(np.mean(np.square(peaks[name]), axis=0))


def _families(
    model: ModelProto, convolutions: list[_Convolution]
) -> Iterator[tuple[list[_Convolution], list[_Convolution]]]:
    """Who makes and who reads each set of tensors that must be scaled together, and can be."""
    if len(list(graph.all_graphs(model.graph))) > 1:
        return
    family: dict[str, set[str]] = {}
    for node in model.graph.node:
        if node.op_type in _SCALE_FREE:
            joined = set().union(*(family.get(n, {n}) for n in (*node.input, node.output[0])))
            family |= dict.fromkeys(joined, joined)
    ours = {convolution.node.output[0] for convolution in convolutions}
    others = [
        n for n in model.graph.node if n.op_type not in _SCALE_FREE and n.output[0] not in ours
    ]
    fixed = {v.name for v in (*model.graph.input, *model.graph.output, *model.graph.initializer)}
    fixed.update(name for node in others for name in node.output)
    fixed.update(name for node in others if node.op_type != "Shape" for name in node.input)
    for names in dict.fromkeys(frozenset(family.get(name, {name})) for name in sorted(ours)):
        makers = [c for c in convolutions if c.node.output[0] in names]
        readers = [c for c in convolutions if c.node.input[0] in names]
        widths = {len(c.bias) for c in makers} | {len(c.input_mean) for c in readers}
        if readers and len(widths) == 1 and fixed.isdisjoint(names):
            yield makers, readers
