"""The range of each activation over a calibration set, measured in ONNX Runtime on the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from servetune.backends.onnx import graph
from servetune.backends.onnx.editing import Editor, editing
from servetune.backends.onnx.graph import Feed
from servetune.backends.onnx.weights import has_range
from servetune.errors import ServeTuneError, explained
from servetune.tuning.calibration.histogram import Histogram
from servetune.tuning.calibration.sets import CalibrationSet
from servetune.tuning.turns import TURNS
from servetune.versions import finds_external_weights, zip_equal

METHODS = ("max", "entropy", "percentile")
_PERCENTILE = 99.99
_FLOAT_MAX = float(np.finfo(np.float32).max)
_WITH_BRANCHES = ("If", "Loop", "Scan", "SequenceMap")  # These read more than their inputs.


def collect_ranges(
    onnx_path: str | os.PathLike[str],
    calibration: CalibrationSet | Sequence[Feed],
    method: str = "max",
    *,
    percentile: float = _PERCENTILE,
    threads: int | None = None,
) -> dict[str, tuple[float, float]]:
    """The lowest and highest value of every float input and activation, as finite numbers.

    `entropy` and `percentile` read the set a second time, and narrow the ranges of the inputs of
    weighted nodes, where rounding costs most. Batches with NaN, infinity or absurd values are left
    out. Memory depends on the largest batch, not on how many there are.
    """
    check_method(method, percentile)
    path, calibration = Path(onnx_path), _screened(calibration)
    ranges = _extremes(path, calibration, threads)
    return _narrowed(path, calibration, ranges, method, threads, percentile)


def narrowed(
    path: Path, feeds: Sequence[Feed], extremes: graph.Ranges, method: str, threads: int
) -> dict[str, tuple[float, float]]:
    """What `collect_ranges` gives with this method, from what it gave with `max`."""
    return _narrowed(path, _screened(feeds), extremes, method, threads, _PERCENTILE)


def _screened(calibration: CalibrationSet | Sequence[Feed]) -> CalibrationSet:
    if not isinstance(calibration, CalibrationSet):
        calibration = CalibrationSet.from_feeds(calibration)
    return calibration.screened()


def _narrowed(
    path: Path,
    feeds: Iterable[Feed],
    extremes: graph.Ranges,
    method: str,
    threads: int | None,
    percentile: float,
) -> dict[str, tuple[float, float]]:
    ranges = dict(extremes)
    if method != "max":
        for name, histogram in _histograms(path, feeds, threads, extremes).items():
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


def observe(
    path: Path,
    feeds: Iterable[Feed],
    threads: int | None,
    choose: Callable[[Editor], Iterable[str]],
    reduce: Callable[[Editor, ir.Value], ir.Value] = lambda _, value: value,
) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the FP32 values of each chosen tensor, for one batch after another.

    What `reduce` adds to a private copy of the graph spares holding all of the tensors at once.
    """
    model = graph.load_model(path, weights=not finds_external_weights())
    graph.infer_types(model)
    with editing(model, "servetune_probe") as editor:
        values, results = ir.convenience.create_value_mapping(editor.graph), {}
        places = dict(zip_equal([None, *editor.graph], [*editor.graph, None]))  # right after each
        for name in dict.fromkeys(choose(editor)):
            value = values[name]
            editor.before = places[value.producer()]
            if value.dtype != ir.DataType.FLOAT:
                value = editor.add("Cast", value, to=ir.DataType.FLOAT)
            result = reduce(editor, value)
            results[name], result.dtype = result.name, ir.DataType.FLOAT
            if not result.is_graph_output():
                editor.graph.outputs.append(result)
    if not results:
        return
    wanted, serialized = [spec.name for spec in graph.inputs(model)], model.SerializeToString()
    del model, editor
    failure = "does not run in ONNX Runtime on the CPU, as calibration needs"
    remedy = "Check it against the model's inputs and operators."
    with explained(f"{path} {failure}", remedy):
        session = _session(serialized, path.parent, threads)
    del serialized
    for index, feed in enumerate(feeds):
        TURNS.give_way()
        with explained(f"Calibration batch {index} {failure}", remedy):
            given = {name: feed[name] for name in wanted if name in feed}
            yield from zip_equal(results, session.run(list(results.values()), given))


def _session(model: bytes, folder: Path, threads: int | None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.enable_mem_pattern = False  # It would keep a plan for each shape.
    # In the graph's own order. By default the reductions may come last, and all tensors wait.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _extremes(
    path: Path, feeds: Iterable[Feed], threads: int | None
) -> dict[str, tuple[float, float]]:
    def activations(editor: Editor) -> list[str]:
        return [v.name for v in editor.varying(also=_WITH_BRANCHES) if v.dtype in graph.FLOATS]

    def ends(editor: Editor, value: ir.Value) -> ir.Value:
        both = (editor.add(op, value) for op in ("ReduceMin", "ReduceMax"))
        return editor.add("Concat", *(editor.add("Flatten", end, axis=0) for end in both), axis=1)

    found: dict[str, tuple[float, float]] = {}
    for name, values in observe(path, feeds, threads, activations, ends):
        low, high = np.clip(values[0], -_FLOAT_MAX, _FLOAT_MAX)
        least, most = found.get(name, (_FLOAT_MAX, -_FLOAT_MAX))
        found[name] = float(np.fmin(least, low)), float(np.fmax(most, high))
    # A tensor that was always empty or NaN has no range.
    return {name: (low, high) for name, (low, high) in found.items() if low <= high}


def _histograms(
    path: Path, feeds: Iterable[Feed], threads: int | None, ranges: graph.Ranges
) -> dict[str, Histogram]:
    def rounded(editor: Editor) -> list[str]:
        names = (node.input[0] for node in graph.weighted_nodes(editor.proto))
        return [name for name in names if has_range(ranges, name) and any(ranges[name])]

    histograms = {}
    for name, values in observe(path, feeds, threads, rounded):
        if name not in histograms:
            histograms[name] = Histogram(max(map(abs, ranges[name])))
        histograms[name].add(np.abs(values))
    return histograms
