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
from onnx import NodeProto, TensorProto, helper, numpy_helper

from servetune.backends.onnx import graph
from servetune.backends.onnx.graph import Feed
from servetune.backends.onnx.weights import prune, quantizable_nodes
from servetune.tuning.calibration.balance import levelling_factors
from servetune.tuning.calibration.scales import channel_peaks

_STRENGTH = 0.5
_MOST_BATCHES = 64
_MOST_COPIES = 2  # of a weight: each reader needs its own, and a loop may have hundreds


def smooth(source: Path, target: Path, feeds: Sequence[Feed], threads: int) -> None:
    """Write a float graph that gives the same answers, with level inputs to its weights."""
    model = graph.load_model(source)
    nodes = quantizable_nodes(model, None, ())
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    readers, uses = defaultdict(list), Counter(node.input[1] for node in nodes)
    for node in nodes:
        weight = stored[node.input[1]]
        is_matrix = weight.data_type == TensorProto.FLOAT and len(weight.dims) == 2
        if is_matrix and uses[weight.name] <= _MOST_COPIES and not graph.integer(node, "transA"):
            readers[node.input[0]].append(node)

    divisions = []
    for name, peak in _peaks(source, list(readers), feeds[:_MOST_BATCHES], threads).items():
        matrices = [_turned(numpy_helper.to_array(stored[n.input[1]]), n) for n in readers[name]]
        sizes = np.abs(np.hstack(matrices))
        use = np.sqrt(np.square(sizes / np.maximum(sizes.max(axis=0), 1e-20)).mean(axis=1))
        factors = levelling_factors(peak, use, _STRENGTH)
        smoothed, inverse = f"{name}_smoothed", f"{name}_smoothing"
        model.graph.initializer.append(numpy_helper.from_array(1 / factors, inverse))
        divisions.append(helper.make_node("Mul", [name, inverse], [smoothed], smoothed))
        for node, matrix in zip(readers[name], matrices, strict=True):
            # Under a new name, since other nodes may share the old tensor.
            node.input[:2] = smoothed, f"{node.output[0]}_smoothed_weight"
            scaled = _turned(matrix * factors[:, None], node)
            model.graph.initializer.append(numpy_helper.from_array(scaled, node.input[1]))
    graph.insert_before_readers(model, divisions)
    prune(model)
    graph.save_model(model, target)


def _turned(weight: np.ndarray, node: NodeProto) -> np.ndarray:
    """From the form that the node stores to one with a row for each input channel, and back."""
    return weight.T if graph.integer(node, "transB") else weight


def _peaks(
    source: Path, names: list[str], feeds: Sequence[Feed], threads: int
) -> dict[str, np.ndarray]:
    """The largest size in each channel of each tensor that holds data."""
    peaks: dict[str, np.ndarray] = {}
    for values in channel_peaks(source, names, feeds, threads) if names else ():
        for name, peak in zip(names, values, strict=True):
            if 0 <= peak.max() < graph.MASK_LEVEL:
                peaks[name] = np.maximum(peak, peaks.get(name, peak))
    return peaks
