"""Preparing matrix products for dynamic INT8.

A transformer's activations have a few channels that are far larger than the rest, and one scale
serves them all. Each channel is divided by a number on its way in, and its weights are multiplied
by the same, so that activations and weights share the loss.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, editing
from servetune.backends.onnx.graph import Feed
from servetune.backends.onnx.weights import array, is_plain_matrix, quantizable_nodes
from servetune.tuning.calibration.balance import levelling_factors
from servetune.tuning.calibration.scales import observe

_STRENGTH = 0.5
_MOST_BATCHES = 64
_MOST_COPIES = 2  # of a weight: each reader needs its own, and a loop may have hundreds


def smooth(source: Path, target: Path, feeds: Sequence[Feed], threads: int) -> None:
    """Write a float graph that gives the same answers, with level inputs to its weights."""
    with editing(model := graph.load_model(source)) as editor:
        nodes = quantizable_nodes(editor, None, ())
        readers, uses = defaultdict(list), Counter(node.inputs[1] for node in nodes)
        for node in nodes:
            if is_plain_matrix(node) and uses[node.inputs[1]] <= _MOST_COPIES:
                readers[node.inputs[0].name].append(node)
        for name, peak in _peaks(source, list(readers), feeds[:_MOST_BATCHES], threads).items():
            _level(editor, readers[name], peak)
    graph.save_model(model, target)


def _level(editor: Editor, readers: list[ir.Node], peak: np.ndarray) -> None:
    matrices = [_turned(array(node.inputs[1]), node) for node in readers]
    sizes = np.abs(np.hstack(matrices))
    use = np.sqrt(np.square(sizes / np.maximum(sizes.max(axis=0), 1e-20)).mean(axis=1))
    factors = levelling_factors(peak, use, _STRENGTH)
    editor.before, value = readers[0], readers[0].inputs[0]
    inverse = editor.constant(1 / factors, f"{value.name}_smoothing")
    smoothed = editor.add("Mul", value, inverse, name=f"{value.name}_smoothed")
    for node, matrix in zip(readers, matrices, strict=True):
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
