"""Which layers suffer most from quantization."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import GraphProto, TensorProto, helper, numpy_helper

from servetune.accuracy.rules import Rule
from servetune.backends.onnx import graph
from servetune.backends.onnx.graph import Feed, Ranges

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
    model = graph.load_model(source)
    types = graph.infer_types(model)
    readers = defaultdict(list)
    for node in graph.weighted_nodes(model):
        if node.input[0] in ranges and types.get(node.input[0]) == TensorProto.FLOAT:
            readers[node.input[0]].append(node)
    if not readers:
        return []
    for index, (name, nodes) in enumerate(readers.items()):
        rounded = _add_rounding(model.graph, name, index, *_grid(*ranges[name], symmetric))
        for node in nodes:
            node.input[0] = rounded
    model.graph.input.append(
        helper.make_tensor_value_info(_SWITCHES, TensorProto.BOOL, [len(readers)])
    )
    names = [[node.name for node in nodes] for nodes in readers.values()]
    path = work / "switches.onnx"
    graph.save_model(model, path)
    del model, readers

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
            for rule, a, b in zip(rules, clean, found, strict=True):
                error = (a.astype(np.float64) - b) / np.mean(rule.spread)
                harm[index] += np.nan_to_num(np.mean(error**2))
        if time.monotonic() > deadline:
            break
    path.unlink()
    return [name for index in np.argsort(-harm) for name in names[index]]


def _grid(low: float, high: float, symmetric: bool) -> tuple[float, int]:
    """Scale and zero point."""
    low, high = min(low, 0.0), max(high, 0.0)
    if symmetric:
        return max(high, -low, 1e-9) / 127, 128
    scale = max(high - low, 1e-9) / 255
    return scale, round(-low / scale)


def _add_rounding(main: GraphProto, name: str, index: int, scale: float, zero: int) -> str:
    """ONNX Runtime sorts the nodes itself, so they are simply appended."""
    at = f"rounding_{index}"
    constants = {"scale": np.float32(scale), "zero": np.uint8(zero), "index": np.int64(index)}
    main.initializer.extend(
        numpy_helper.from_array(np.array(v), f"{at}_{k}") for k, v in constants.items()
    )
    grid = [f"{at}_scale", f"{at}_zero"]
    main.node.extend(
        [
            helper.make_node("QuantizeLinear", [name, *grid], [f"{at}_q"]),
            helper.make_node("DequantizeLinear", [f"{at}_q", *grid], [f"{at}_dq"]),
            helper.make_node("Gather", [_SWITCHES, f"{at}_index"], [f"{at}_on"]),
            helper.make_node("Where", [f"{at}_on", f"{at}_dq", name], [at]),
        ]
    )
    return at
