"""The gate for an engine that was built offline, with the float ONNX model as the original."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from servetune.accuracy.evidence import Evidence, Metric
from servetune.accuracy.rules import Answer, infer_rules
from servetune.accuracy.verdict import Verdict, judge
from servetune.backends import ONNXRUNTIME
from servetune.backends.onnx.graph import Feed, load_model
from servetune.backends.runner import Declined, Runner
from servetune.backends.wrapping import open_runner
from servetune.errors import ServeTuneError, one_line
from servetune.settings import GateSettings
from servetune.traffic.rows import find_mask, is_batched
from servetune.tuning.calibration.holdout import hash_rows

# The rules are inferred from the first answers, up to this many or this size.
_RULE_BATCHES = 256
_RULE_BYTES = 64 * 2**20
_MIN_NEIGHBOURS = 0.9  # unless it is set: a refusal here ends a script, with no other candidate
_CLASSIFIER = re.compile(r"(^|\.)(classifier|fc|heads?|logits|score)(\.\w+)?\.(weight|bias)$")


class _Pair(NamedTuple):
    """Both answers to one batch, rows first."""

    original: Answer
    candidate: list[np.ndarray]
    rows: list[tuple[int, ...]]
    """For each row of the answers, the hashes of the input rows behind it."""


def gate_engine(
    engine: Runner,
    model: Path,
    batches: Iterable[Feed],
    seen: Collection[int],
    settings: GateSettings,
    *,
    device: str = "cpu",
    threads: int | None = None,
    metric: Metric | None = None,
) -> Verdict:
    """Judge the engine on the distinct rows of `batches` whose hashes are not in `seen`.

    If calibration saw every row, those rows can refuse the engine but cannot pass it.
    """
    if "min_neighbours" not in settings.model_fields_set:
        settings = settings.model_copy(update={"min_neighbours": _MIN_NEIGHBOURS})
    with _running(f"{model} cannot be loaded by ONNX Runtime on the CPU, as the gate needs"):
        original = open_runner(ONNXRUNTIME, model, threads=threads)
    with contextlib.closing(original):
        pairs = _answers(original, engine, batches, device)
        first = list(_first(pairs))
        if not first:
            return Verdict("undecided", "no batch fits the engine's profiles", {})
        answers = [pair.original for pair in first]
        rules = infer_rules(original.output_names, answers, settings.outputs, _class_counts(model))
        fresh, familiar = Evidence(), Evidence()
        judged: set[tuple[int, ...]] = set()
        for pair in itertools.chain(first, pairs):
            for index, hashes in enumerate(pair.rows):
                if hashes not in judged:
                    judged.add(hashes)
                    evidence = familiar if any(row in seen for row in hashes) else fresh
                    row = slice(index, index + 1)
                    mask = None if pair.original.mask is None else pair.original.mask[row]
                    answer = Answer([array[row] for array in pair.original.outputs], mask)
                    evidence.add(rules, answer, [a[row] for a in pair.candidate], metric=metric)
    fresh.fault = fresh.fault or familiar.fault
    if fresh.rows or fresh.fault:
        return judge(fresh, settings)
    verdict = judge(familiar, settings)
    if verdict.outcome == "refuse":
        return verdict
    reason = f"calibration saw all {familiar.rows} rows, so none was held out"
    return Verdict("undecided", reason, verdict.figures)


def _class_counts(model: Path) -> set[int]:
    """The widths of the layers that are named like classifiers. Exporters keep those names."""
    weights = load_model(model, weights=False).graph.initializer
    return {tensor.dims[0] for tensor in weights if tensor.dims and _CLASSIFIER.search(tensor.name)}


def _answers(
    original: Runner, engine: Runner, batches: Iterable[Feed], device: str
) -> Iterator[_Pair]:
    for index, feed in enumerate(batches):
        try:
            with _running(f"Batch {index} does not run in the engine"):
                found = _run(engine, feed, device)
        except Declined:
            continue
        with _running(f"Batch {index} does not run in the float model"):
            expected = list(_run(original, feed, "cpu").values())
        candidate = [found[name] for name in original.output_names]
        hashes, arrays = hash_rows(feed), list(feed.values())
        shapes = [a.shape for a in (*arrays, *expected, *candidate)]
        if is_batched(shapes) and all(a.ndim for a in (*expected, *candidate)):
            mask = find_mask(list(feed), arrays)
            answer = Answer(expected, None if mask is None else arrays[mask].astype(bool))
            yield _Pair(answer, candidate, [(row,) for row in hashes])
        else:
            answer = Answer([array[None] for array in expected])
            yield _Pair(answer, [array[None] for array in candidate], [tuple(hashes)])


def _first(pairs: Iterator[_Pair]) -> Iterator[_Pair]:
    size = 0
    for pair in itertools.islice(pairs, _RULE_BATCHES):
        yield pair
        size += sum(array.nbytes for array in pair.candidate)
        if size > _RULE_BYTES:
            return


def _run(runner: Runner, feed: Feed, device: str) -> dict[str, np.ndarray]:
    tensors = [torch.from_numpy(feed[name].copy()).to(device) for name in runner.input_names]
    outputs = zip(runner.output_names, runner.run(tensors), strict=True)
    return {name: tensor.cpu().numpy() for name, tensor in outputs}


@contextlib.contextmanager
def _running(failure: str) -> Iterator[None]:
    try:
        yield
    except Declined:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise ServeTuneError(
            f"{failure} ({one_line(error)}). Mend that, or build without the gate (--no-gate)."
        ) from error
