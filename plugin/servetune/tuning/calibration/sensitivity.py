"""Which layers suffer most from quantization."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from servetune.accuracy.rules import Rule
from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import editing
from servetune.backends.onnx.graph import Feed, Ranges
from servetune.versions import zip_equal

_SWITCHES = "quantization_switches"
_MOST_BATCHES = 16


def rank_nodes(
    source: Path,
    feeds: Sequence[Feed],
    ranges: Ranges,
    rules: Sequence[Rule],
    *,
    symmetric: bool,
    threads: int,
    seconds: float,
    work: Path,
) -> list[str]:
    """The weighted nodes, those first whose input does most harm when rounded to 8 bits.

    One graph is made in which each rounding has a switch, so that trying a layer costs a run and
    not a build. Weights are scaled per channel and lose little; they are not tried.
    """
    path = work / "switches.onnx"
    if not (names := _write_switches(source, path, ranges, symmetric)):
        return []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    harm = np.zeros(len(names))
    deadline = time.monotonic() + seconds
    for feed in feeds[:_MOST_BATCHES]:
        clean = session.run(None, feed | {_SWITCHES: np.zeros(len(names), bool)})
        for index, switches in enumerate(np.eye(len(names), dtype=bool)):
            found = session.run(None, feed | {_SWITCHES: switches})
            for rule, a, b in zip_equal(rules, clean, found):
                error = (a.astype(np.float64) - b) / np.mean(rule.spread)
                harm[index] += np.nan_to_num(np.mean(error**2))
        if time.monotonic() > deadline:
            break
    path.unlink()
    return [name for index in np.argsort(-harm) for name in names[index]]


def _grid(low: float, high: float, symmetric: bool) -> tuple[np.float32, np.uint8]:
    """Scale and zero point."""
    low, high = min(low, 0.0), max(high, 0.0)
    if symmetric:
        return np.float32(max(high, -low, 1e-9) / 127), np.uint8(128)
    scale = max(high - low, 1e-9) / 255
    return np.float32(scale), np.uint8(round(-low / scale))


def _write_switches(source: Path, target: Path, ranges: Ranges, symmetric: bool) -> list[list[str]]:
    """Returns the nodes behind each switch. New nodes come last: ONNX Runtime sorts them itself."""
    model = graph.load_model(source)
    types, readers = graph.infer_types(model), defaultdict(list)
    for node in graph.weighted_nodes(model):
        if node.input[0] in ranges and types.get(node.input[0]) == ir.DataType.FLOAT:
            readers[node.input[0]].append(node.name)
    if not readers:
        return []
    with editing(model, "rounding") as editor:
        add, nodes = editor.add, {node.name: node for node in editor.graph}
        editor.graph.inputs.append(switches := ir.val(_SWITCHES, ir.DataType.BOOL, [len(readers)]))
        for index, names in enumerate(readers.values()):
            value = nodes[names[0]].inputs[0]
            grid = list(map(editor.constant, _grid(*ranges[value.name], symmetric)))
            rounded = add("DequantizeLinear", add("QuantizeLinear", value, *grid), *grid)
            chosen = add("Where", add("Gather", switches, editor.constant(index)), rounded, value)
            for name in names:
                nodes[name].replace_input_with(0, chosen)
    graph.save_model(model, target)
    return list(readers.values())
