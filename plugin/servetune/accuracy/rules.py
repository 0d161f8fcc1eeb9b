"""Which rule each output is judged by, and the scale of its values."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from servetune.data import Data
from servetune.errors import Untunable

Kind = Literal["scores", "embedding", "values", "exact", "unclear"]

_SCORE_NAMES = re.compile(r"logit|score|prob")
_EMBEDDING_NAMES = re.compile(r"hidden|embed|pooler|feature")
_MAX_COLUMNS = 64  # up to this many, each column of an output has a spread of its own


class Answer(NamedTuple):
    """The original's outputs for one call, rows first, with the mask of its inputs."""

    outputs: Sequence[np.ndarray]
    mask: np.ndarray | None = None


class Rule(Data):
    """How one output is judged. An `unclear` one must pass as scores and as values."""

    name: str
    kind: Kind
    spread: tuple[float, ...] = (1.0,)
    """How much the original's values vary: one figure, or one for each column."""
    axis: int = -1
    """Of the classes, or of the features."""
    probabilities: bool = False
    masked: bool = False
    """Axis 1 runs over the positions of the mask."""


def infer_rules(
    names: Sequence[str],
    answers: Sequence[Answer],
    kinds: Mapping[str, Kind] | None = None,
    class_counts: Collection[int] = (),
) -> tuple[Rule, ...]:
    """A rule for each output, from its name and the original's answers.

    `kinds` overrides by name. `class_counts` are the widths of the model's classifier layers.
    """
    for name in (kinds or {}).keys() - set(names):
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
        raise Untunable(
            f"servetune.gate.outputs names {name!r} but the outputs are {', '.join(names)}. "
            f"Did you mean {nearest}?"
        )
    return tuple(
        _rule(name, index, answers, (kinds or {}).get(name), class_counts)
        for index, name in enumerate(names)
    )


def _rule(
    name: str,
    index: int,
    answers: Sequence[Answer],
    kind: Kind | None,
    class_counts: Collection[int],
) -> Rule:
    arrays = [answer.outputs[index] for answer in answers]
    masks = [answer.mask for answer in answers]
    rank = arrays[0].ndim
    masked = all(
        m is not None and a.shape[:2] == m.shape for a, m in zip(arrays, masks, strict=True)
    )
    if arrays[0].dtype.kind != "f":
        return Rule(name=name, kind="exact", masked=masked)

    axis = 1 if rank >= 4 and not masked else -1
    real = [a[m] for a, m in zip(arrays, masks, strict=True)] if masked else arrays
    columns = _columns(real, axis, over_positions=masked and rank == 2)
    width = columns.shape[1]
    chooses = rank >= 2 and (width > 1 or arrays[0].shape[axis] > 1)
    probabilities = bool(width > 1 and columns.min() >= 0 and _near_one(columns.sum(axis=1)))
    label = name.lower()
    if kind is None:
        if chooses and (probabilities or _SCORE_NAMES.search(label)):
            kind = "scores"
        elif width >= 8 and (
            _EMBEDDING_NAMES.search(label) or _near_one(np.linalg.norm(columns, axis=1))
        ):
            kind = "embedding"
        elif chooses and width in class_counts and "box" not in label:
            kind = "scores"
        else:
            kind = "unclear" if chooses and rank == 2 and "box" not in label else "values"
    if kind == "scores" and not probabilities and columns.min() >= 0 and columns.max() <= 1:
        # Sigmoid outputs: a softmax over them would flatten every difference.
        kind = "unclear"
    if kind in ("scores", "unclear", "embedding") and not chooses:
        kind = "values"
    return Rule(
        name=name,
        kind=kind,
        spread=_spread(columns),
        axis=axis,
        probabilities=probabilities,
        masked=masked,
    )


def _columns(arrays: Sequence[np.ndarray], axis: int, over_positions: bool) -> np.ndarray:
    """A bounded matrix of finite values: a column for each feature, if their number is fixed."""
    widths = {array.shape[axis] if array.ndim > 1 else 1 for array in arrays}
    width = widths.pop() if len(widths) == 1 and not over_positions else 1
    parts = []
    for array in arrays:
        part = (np.moveaxis(array, axis, -1) if array.ndim > 1 else array).reshape(-1, width or 1)
        parts.append(part[:: len(part) // 257 + 1].astype(np.float64))
    columns = np.concatenate(parts)
    finite = columns[np.isfinite(columns).all(axis=1)]
    return finite if len(finite) else np.zeros((1, width or 1))


def _near_one(values: np.ndarray) -> bool:
    return bool(np.allclose(values, 1, atol=5e-3))


def _spread(columns: np.ndarray) -> tuple[float, ...]:
    # Clipping the tails keeps a few wild answers from excusing errors on all the others.
    deviation = np.clip(columns, *np.quantile(columns, [0.01, 0.99], axis=0)).std(axis=0)
    size = np.median(np.abs(columns), axis=0)
    spread = np.maximum(deviation, np.maximum(1e-3 * size, 1e-3 * deviation.mean() + 1e-9))
    if len(spread) > _MAX_COLUMNS:
        return (float(np.sqrt(np.mean(spread**2))),)
    return tuple(map(float, spread))
