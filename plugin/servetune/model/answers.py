"""Tensors, in the form in which the accuracy rules take them."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from servetune.accuracy.evidence import Metric
from servetune.accuracy.rules import Answer
from servetune.errors import Untunable, one_line
from servetune.model.structure import to_numpy
from servetune.settings import GateSettings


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


def load_metric(gate: GateSettings) -> Metric | None:
    """The user's own metric function, from a file in the archive."""
    if gate.metric is None:
        return None
    file, _, name = gate.metric.partition(":")
    try:
        module = importlib.import_module(file.removesuffix(".py").split("/")[-1])
        metric: Metric = getattr(module, name)
    except (ImportError, AttributeError) as error:
        what = f"servetune.gate.metric is {gate.metric} but cannot be loaded ({one_line(error)})."
        remedy = "Add the file to the archive with --extra-files."
        raise Untunable(what, remedy, "setting", "gate.metric") from error
    return metric
