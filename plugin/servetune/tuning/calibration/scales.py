"""The range of each activation over a calibration set, measured in ONNX Runtime on the CPU."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, helper

from servetune.backends.onnx import graph
from servetune.backends.onnx.graph import Feed
from servetune.backends.onnx.weights import has_range
from servetune.errors import ServeTuneError, one_line
from servetune.tuning.calibration.histogram import Histogram
from servetune.tuning.calibration.sets import CalibrationSet

METHODS = ("max", "entropy", "percentile")
_FLOAT_MAX = float(np.finfo(np.float32).max)


def collect_ranges(
    onnx_path: str | os.PathLike[str],
    calibration: CalibrationSet | Sequence[Feed],
    method: str = "max",
    *,
    percentile: float = 99.99,
    threads: int | None = None,
) -> dict[str, tuple[float, float]]:
    """The lowest and highest value of every float input and activation, as finite numbers.

    `entropy` and `percentile` read the set a second time, and narrow the ranges of the inputs of
    weighted nodes, where rounding costs most. Batches with NaN, infinity or absurd values are left
    out. Memory depends on the largest batch, not on how many there are.
    """
    check_method(method, percentile)
    if not isinstance(calibration, CalibrationSet):
        calibration = CalibrationSet.from_feeds(calibration)
    calibration = calibration.screened()
    path = Path(onnx_path)
    ranges = _extremes(_Probe(path, threads), calibration)
    if method != "max":
        probe = _Probe(path, threads)
        for name, histogram in _histograms(probe, calibration, ranges).items():
            edge = histogram.entropy() if method == "entropy" else histogram.percentile(percentile)
            low, high = ranges[name]
            ranges[name] = (min(max(low, -edge), edge), max(min(high, edge), -edge))
    return ranges


def check_method(method: str, percentile: float) -> None:
    """Raise unless `collect_ranges` takes these."""
    if method not in METHODS:
        raise ServeTuneError(
            f"The calibration method is {method!r}. Choose one of {', '.join(METHODS)}."
        )
    if not 50 <= percentile <= 100:
        raise ServeTuneError(
            f"The percentile is {percentile}. Give one from 50 to 100: 99.99, say."
        )


def activations(
    path: Path, names: list[str], feeds: Iterable[Feed], threads: int | None
) -> Iterator[list[np.ndarray]]:
    """The values of these FP32 tensors, for one batch after another."""
    return _Probe(path, threads).run(names, feeds)


def channel_peaks(
    path: Path, names: list[str], feeds: Iterable[Feed], threads: int | None
) -> Iterator[list[np.ndarray]]:
    """The largest size in each channel (the last axis) of these FP32 tensors, batch by batch.

    They are reduced in the graph, so that they are not all held at once. That takes opset 18.
    """
    probe = _Probe(path, threads)
    rows = probe.add("Constant", value_ints=[0])
    flat = [probe.add("Abs", probe.add("Flatten", name, axis=-1)) for name in names]
    return probe.run([probe.add("ReduceMax", sizes, rows, keepdims=0) for sizes in flat], feeds)


class _Probe:
    """A private copy of the graph, with extra outputs that look at its activations."""

    def __init__(self, path: Path, threads: int | None) -> None:
        self.model: ModelProto = graph.load_model(path, weights=False)
        self._path, self._threads = path, threads
        self._types = graph.infer_types(self.model)

    def activations(self) -> list[str]:
        """The float tensors that depend on an input."""
        varying = dict.fromkeys(spec.name for spec in graph.inputs(self.model))
        for node in self.model.graph.node:
            branches = any(attribute.HasField("g") for attribute in node.attribute)
            if branches or any(name in varying for name in node.input):
                varying |= dict.fromkeys(node.output)
        return [name for name in varying if self._types.get(name) in graph.FLOATS]

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return the name of its result."""
        name = f"servetune_probe_{len(self.model.graph.node)}"
        self.model.graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def as_float(self, name: str) -> str:
        if self._types.get(name) == TensorProto.FLOAT:
            return name
        return self.add("Cast", name, to=TensorProto.FLOAT)

    def run(self, names: list[str], feeds: Iterable[Feed]) -> Iterator[list[np.ndarray]]:
        """The values of these float tensors, for one batch after another."""
        known = {value.name for value in self.model.graph.output}
        self.model.graph.output.extend(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            for name in names
            if name not in known
        )
        wanted = [spec.name for spec in graph.inputs(self.model)]
        subject = f"{self._path}"
        try:
            session = self._session()
            for index, feed in enumerate(feeds):
                subject = f"Calibration batch {index}"
                yield session.run(names, {name: feed[name] for name in wanted if name in feed})
        except ServeTuneError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise ServeTuneError(
                f"{subject} does not run in ONNX Runtime on the CPU, as calibration needs "
                f"({one_line(error)}). Check it against the model's inputs and operators."
            ) from error

    def _session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads or 0
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.enable_mem_pattern = False  # It would keep a plan for each shape.
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self._path.parent)
        )
        serialized = self.model.SerializeToString()
        self.model = ModelProto()
        return onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])


def _extremes(probe: _Probe, feeds: Iterable[Feed]) -> dict[str, tuple[float, float]]:
    names = probe.activations()
    if not names:
        return {}
    ends = [
        probe.add(op, tensor, keepdims=0)
        for tensor in map(probe.as_float, names)
        for op in ("ReduceMin", "ReduceMax")
    ]
    low, high = np.full(len(names), np.inf), np.full(len(names), -np.inf)
    for values in probe.run(ends, feeds):
        low, high = np.fmin(low, values[0::2]), np.fmax(high, values[1::2])
    low, high = (np.clip(end, -_FLOAT_MAX, _FLOAT_MAX) for end in (low, high))
    # A tensor that was always empty or NaN has no range.
    return {n: (float(a), float(b)) for n, a, b in zip(names, low, high, strict=True) if a <= b}


def _histograms(probe: _Probe, feeds: Iterable[Feed], ranges: graph.Ranges) -> dict[str, Histogram]:
    histograms = {
        name: Histogram(max(map(abs, ranges[name])))
        for name in (node.input[0] for node in graph.weighted_nodes(probe.model))
        if has_range(ranges, name) and any(ranges[name])
    }
    if histograms:
        magnitudes = [probe.add("Abs", probe.as_float(name)) for name in histograms]
        for values in probe.run(magnitudes, feeds):
            for histogram, tensor in zip(histograms.values(), values, strict=True):
                histogram.add(tensor)
    return histograms
