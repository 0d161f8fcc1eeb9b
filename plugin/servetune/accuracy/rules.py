"""Which rule each output is judged by, and the scale of its values."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from servetune.data import Data
from servetune.errors import Untunable, did_you_mean
from servetune.versions import zip_equal

Kind = Literal["scores", "labels", "embedding", "values", "exact", "unclear"]
Squash = Literal["softmax", "sigmoid"]

_SCORE_NAMES = re.compile(r"logit|score|prob")
_EMBEDDING_NAMES = re.compile(r"hidden|embed|pooler|feature")
_ROLES = "boxes", "scores", "labels"
_MAX_COLUMNS = 64  # up to this many, each column of an output has a spread of its own
_CENTRED = 0.4  # of the row means that independent scores would have
_WIDE, _VERY_WIDE = 20, 100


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
    also_labels: bool = False
    """The handler may take each score as a yes or a no, so it must pass as labels too."""
    sigmoids: bool = False
    """The values lie from 0 to 1 without adding up to 1, so a label is on above 0.5."""
    detections: str = ""
    """If it has an entry for each thing that was found, the name of those things' boxes."""
    role: str = ""
    """Among such outputs: `boxes`, `scores`, `labels`, or none."""

    @property
    def picks_class(self) -> bool:
        return self.kind in ("scores", "unclear")

    @property
    def picks_labels(self) -> bool:
        return self.kind == "labels" or self.also_labels


def infer_rules(
    names: Sequence[str],
    answers: Sequence[Answer],
    kinds: Mapping[str, Kind] | None = None,
    class_counts: Collection[int] = (),
    squash: Squash | None = None,
) -> tuple[Rule, ...]:
    """A rule for each output, from its name and the original's answers.

    `kinds` overrides by name. `class_counts` are the widths of the model's classifier layers,
    and `squash` is what the model says is done with its scores.
    """
    check_names(kinds or (), names)
    kinds = kinds or {}
    lists = _detections([name if name not in kinds else "" for name in names], answers)

    def rule(index: int, name: str) -> Rule:
        boxes, role = lists.get(name, ("", ""))
        if role:
            return Rule(name=name, kind="values", detections=boxes, role=role)
        kind = "values" if boxes else kinds.get(name)
        return _rule(name, index, answers, kind, class_counts, squash).but(detections=boxes)

    return tuple(rule(index, name) for index, name in enumerate(names))


def _detections(names: Sequence[str], answers: Sequence[Answer]) -> dict[str, tuple[str, str]]:
    """Outputs that list one image's detections, each with the name of their boxes and its role."""
    arrays = {name: [a.outputs[index] for a in answers] for index, name in enumerate(names) if name}
    found: dict[str, tuple[str, str]] = {}
    for boxes in (name for name in arrays if name.endswith("boxes")):
        stem = boxes.removesuffix("boxes")
        sizes = [(1, *array.shape[1:2]) for array in arrays[boxes]]
        group = {
            name: name.removeprefix(stem).replace("classes", "labels")
            for name, seen in arrays.items()
            if name.startswith(stem) and [array.shape[:2] for array in seen] == sizes
        }
        roles = [arrays[name] for role in _ROLES for name in group if group[name] == role]
        if len(roles) == len(_ROLES) and all(map(_are_detections, *roles)):
            found |= {name: (boxes, role if role in _ROLES else "") for name, role in group.items()}
    return found


def _are_detections(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> bool:
    """With boxes given by two corners, and probabilities."""
    if boxes.shape[2:] != (4,) or (scores.ndim, labels.ndim) != (2, 2) or labels.dtype.kind == "f":
        return False
    return bool((boxes[..., :2] <= boxes[..., 2:]).all() and ((scores >= 0) & (scores <= 1)).all())


def check_names(given: Collection[str], names: Sequence[str]) -> None:
    """Raises Untunable if `gate.outputs` names an output that there is not."""
    for name in sorted(set(given) - set(names)):
        outputs = ", ".join(dict.fromkeys(names))
        what = f"servetune.gate.outputs names {name!r} but the outputs are {outputs}."
        raise Untunable(what, did_you_mean(name, names), "setting", "gate.outputs")


def _rule(
    name: str,
    index: int,
    answers: Sequence[Answer],
    kind: Kind | None,
    class_counts: Collection[int],
    squash: Squash | None,
) -> Rule:
    arrays = [answer.outputs[index] for answer in answers]
    masks = [answer.mask for answer in answers]
    rank = arrays[0].ndim
    masked = all(m is not None and a.shape[:2] == m.shape for a, m in zip_equal(arrays, masks))
    if arrays[0].dtype.kind != "f":
        return Rule(name=name, kind="exact", masked=masked)

    axis = 1 if rank >= 4 and not masked else -1
    real = [a[m] for a, m in zip_equal(arrays, masks)] if masked else arrays
    columns = _columns(real, axis, over_positions=masked and rank == 2)
    width = columns.shape[1]
    chooses = rank >= 2 and (width > 1 or arrays[0].shape[axis] > 1)
    probabilities = bool(width > 1 and columns.min() >= 0 and _near_one(columns.sum(axis=1)))
    sigmoids = bool(not probabilities and columns.min() >= 0 and columns.max() <= 1)
    label, given = name.lower(), kind is not None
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
    also_labels = False
    if not given and not probabilities and not (masked and rank == 2):
        if kind == "scores" and squash == "sigmoid":
            kind = "labels"
        elif kind in ("scores", "unclear"):
            also_labels = sigmoids or not (squash or _is_for_softmax(columns))
        elif kind == "values" and not chooses and "box" not in label:
            also_labels = rank <= 2 or bool(_SCORE_NAMES.search(label)) or 1 in class_counts
    if kind == "scores" and sigmoids:
        kind = "unclear"  # a softmax over them would flatten every difference
    if kind in ("scores", "unclear", "embedding") and not chooses:
        kind = "values"
    return Rule(
        name=name,
        kind=kind,
        spread=_spread(columns),
        axis=axis,
        probabilities=probabilities,
        masked=masked,
        also_labels=also_labels,
        sigmoids=sigmoids,
    )


def _is_for_softmax(logits: np.ndarray) -> bool:
    """Whether the values show that their signs decide nothing."""
    width, on = logits.shape[1], (logits > 0).sum(axis=1)
    if _near_one(np.exp(np.minimum(logits, 1)).sum(axis=1)) and not on.any():
        return True  # log-probabilities
    # Softmax's gradients add up to zero, so training leaves each row's mean near it. One label
    # that is always on can balance the others too, but not in how they vary.
    if all(
        np.mean(values.mean(axis=1) ** 2) < _CENTRED**2 * np.mean(values**2) / width
        for values in (logits, logits - logits.mean(axis=0))
    ):
        return True
    # As labels, many scores would be mostly guesses, or never two at a time.
    guesses = width > _WIDE and np.median(np.abs(logits)) < 1
    return bool(guesses or (width >= _VERY_WIDE and np.mean(on > 1) < 0.1))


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
