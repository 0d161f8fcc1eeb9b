"""What the accuracy rules take from a model: its answers, what its scores mean, and a metric."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from servetune.accuracy.evidence import Metric
from servetune.accuracy.rules import Answer, Squash
from servetune.errors import Untunable, one_line
from servetune.model.decoding import DecodingStep
from servetune.model.structure import to_numpy
from servetune.settings import GateSettings

_PROBLEMS: dict[object, Squash] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}
_ALWAYS_SOFTMAX = (
    "ForCTC",
    "ForCausalLM",
    "ForMaskedLM",
    "ForMultipleChoice",
    "ForTokenClassification",
    "LMHeadModel",
)


def rows_first(outputs: Sequence[Tensor], batched: bool) -> list[np.ndarray]:
    """A call that is not batched is one row. In one that is, every row shares a scalar."""
    arrays = [to_numpy(tensor) for tensor in outputs]
    if not batched:
        return [array[None] for array in arrays]
    rows = next((len(array) for array in arrays if array.ndim), 1)
    return [array if array.ndim else np.full(rows, array) for array in arrays]


def answer(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], batched: bool, mask: int | None
) -> Answer:
    real = None if mask is None or not batched else to_numpy(inputs[mask]) != 0
    return Answer(rows_first(outputs, batched), real)


def squash_of(module: nn.Module) -> Squash | None:
    """Only transformers' own classes tell: a subclass may have been trained with another loss."""
    kind = type(module)
    if isinstance(module, DecodingStep):
        return "softmax"
    if problem := _PROBLEMS.get(str(getattr(vars(module).get("config"), "problem_type", None))):
        return problem
    theirs = kind.__module__.startswith("transformers.")
    return "softmax" if theirs and kind.__name__.endswith(_ALWAYS_SOFTMAX) else None


def metric_names(metric: str) -> tuple[str, str]:
    """Of its Python module and of its function."""
    file, _, name = metric.partition(":")
    return file.removesuffix(".py").split("/")[-1], name


def load_metric(gate: GateSettings) -> Metric | None:
    """The user's own metric function, from a file in the archive."""
    if gate.metric is None:
        return None
    home, name = metric_names(gate.metric)
    main = sys.modules["__main__"]  # which an import would run again
    is_main = Path(getattr(main, "__file__", "")).stem == home and hasattr(main, name)
    try:
        module = main if is_main else importlib.import_module(home)
        metric: Metric = getattr(module, name)
    except (ImportError, AttributeError) as error:
        what = f"servetune.gate.metric is {gate.metric} but cannot be loaded ({one_line(error)})."
        remedy = "Add the file to the archive with --extra-files, or for tune() put it on sys.path."
        raise Untunable(what, remedy, "setting", "gate.metric") from error
    return metric


def some_rows(tensors: Sequence[Tensor], rows: list[int]) -> list[Tensor]:
    """Copies, of a batch's tensors. A scalar is for all rows."""
    return [tensor[rows] if tensor.ndim else tensor for tensor in tensors]
