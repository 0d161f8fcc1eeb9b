"""How far one answer is from the original's, row by row.

Every measure is a cost: zero for equal answers. With it comes what the row *could* have cost,
given how far apart the answers are; the confidence bounds allow for one such row not yet seen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from servetune.accuracy.decisions import TOSS_UP, Decided, decided, label_logits
from servetune.accuracy.detections import LABEL, SCORE, overlap, paired
from servetune.accuracy.rules import Answer, Rule
from servetune.versions import zip_equal

_CONFIDENT = 0.5  # a detection of this score is an outcome


class Cost(NamedTuple):
    value: float
    could_be: float


class Comparison(NamedTuple):
    """One row of one output."""

    costs: dict[str, Cost]
    decisions: Sequence[Decided] = ()
    embeddings: tuple[np.ndarray, np.ndarray] | None = None
    """The original's and the candidate's, each as one vector."""


def fault(rule: Rule, original: np.ndarray, candidate: np.ndarray) -> str | None:
    """What is wrong with an output, whatever the limits are."""
    if original.shape != candidate.shape:
        return f"{rule.name} has shape {candidate.shape} where the original's is {original.shape}"
    if original.dtype.kind == "f" and (np.isfinite(original) != np.isfinite(candidate)).any():
        return f"{rule.name} has NaN or infinity in other places than the original's"
    return None


def compare_row(
    rule: Rule, original: np.ndarray, candidate: np.ndarray, mask: np.ndarray | None
) -> Comparison:
    """Compare one row of one output. Masked positions are left out."""
    if rule.masked and mask is not None and original.shape[:1] == mask.shape:
        original, candidate = original[mask], candidate[mask]
    if original.size == 0:
        return Comparison({})
    if rule.role:
        return _detections(rule, original, candidate)
    if rule.kind == "exact":
        unequal = {"unequal": Cost(float(np.mean(original != candidate)), 1.0)}
        if original.size > 1 or original.dtype.kind == "f":
            return Comparison(unequal)
        kept, nothing = np.ravel(original == candidate), np.zeros(1)
        outcomes = np.ravel(original).astype(np.int64)
        return Comparison(unequal, [Decided(rule.name, 0, outcomes, kept, nothing, nothing)])

    a, b = (_vectors(rule, array) for array in (original, candidate))
    spread = np.array(rule.spread) if len(rule.spread) == a.shape[1] else np.mean(rule.spread)
    error = float(np.sqrt(np.mean(((a - b) / spread) ** 2)))
    costs = {"distance": Cost(error, error)}
    if rule.kind in ("values", "unclear"):
        costs["error"] = Cost(error, 2 * error)
    if rule.picks_class:
        costs |= _scores(rule, a, b)
    if rule.picks_labels:
        costs |= _labels(rule, a, b)
    if rule.kind == "embedding":
        pooled = original.ndim == 2
        whole = (a.mean(axis=0), b.mean(axis=0)) if pooled else (a.ravel(), b.ravel())
        return Comparison(costs | _embedding(a, b, whole, pooled), embeddings=whole)
    found = list(decided(rule, a, b))
    if rule.masked and original.ndim == 1 and rule.picks_class:
        # The classes are positions, and none of those is an outcome of its own.
        found = [one._replace(width=1, outcomes=0 * one.outcomes) for one in found]
    return Comparison(costs, found)


def distances(
    rules: Sequence[Rule], original: Answer, candidate: Sequence[np.ndarray], worst: bool = False
) -> list[float]:
    """For each output, a call's error in standard deviations: its median row's, or its `worst`.

    Infinite where there is a fault. This is the check for a handful of calls, too few for the
    gate: corners and spot checks.
    """
    result = []
    for rule, a, b in paired(rules, original.outputs, candidate):
        if fault(rule, a, b):
            result.append(np.inf)
            continue
        masks = [None] * len(a) if original.mask is None else original.mask
        rows = [compare_row(rule, *row).costs for row in zip_equal(a, b, masks)]
        found = [cost.value for row in rows for k, cost in row.items() if k in DISTANCES]
        result.append(float(max(found) if worst else np.median(found)) if found else 0.0)
    return result


DISTANCES = ("distance", "unequal")


def _vectors(rule: Rule, row: np.ndarray) -> np.ndarray:
    """A row as a matrix with one line for each position."""
    row = np.atleast_1d(row).astype(np.float64)
    row = np.nan_to_num(row, nan=0.0, posinf=1e30, neginf=-1e30)
    if rule.axis == 1:
        row = np.moveaxis(row, 0, -1)
    return row.reshape(-1, row.shape[-1])


def _softmax(scores: np.ndarray) -> np.ndarray:
    raised = np.exp(scores - scores.max(axis=1, keepdims=True))
    return raised / raised.sum(axis=1, keepdims=True)


def _scores(rule: Rule, a: np.ndarray, b: np.ndarray) -> dict[str, Cost]:
    p, q = (a, b) if rule.probabilities else (_softmax(a), _softmax(b))
    picked = np.take_along_axis(p, b.argmax(axis=1)[:, None], axis=1)[:, 0]
    shift = float(np.abs(p - q).max(axis=1).mean())
    return {
        "loss": Cost(float((p.max(axis=1) - picked).mean()), min(1.0, 2 * shift)),
        "disagreement": Cost(float(np.mean(a.argmax(axis=1) != b.argmax(axis=1))), 1.0),
        "shift": Cost(shift, min(1.0, 2 * shift)),
    }


def _labels(rule: Rule, a: np.ndarray, b: np.ndarray) -> dict[str, Cost]:
    x, y = label_logits(rule, a), label_logits(rule, b)
    # If the scores are classes after all, many lie near zero, and their signs mean nothing.
    meant = np.abs(x) >= (TOSS_UP if rule.also_labels else 0)
    changed = float((meant & ((x > 0) != (y > 0))).any(axis=1).mean())
    p, q = (0.5 + 0.5 * np.tanh(logits / 2) for logits in (x, y))
    shift = float(np.abs(p - q).max(axis=1).mean())
    costs = {"other_labels": Cost(changed, min(1.0, 4 * float(np.abs(x - y).max())))}
    return costs | ({"shift": Cost(shift, min(1.0, 2 * shift))} if rule.kind == "labels" else {})


def _detections(rule: Rule, a: np.ndarray, b: np.ndarray) -> Comparison:
    """Of paired ones. Each weighs as its score squared, so no threshold needs to be guessed."""
    p, q = a[:, SCORE], b[:, SCORE]
    weights = np.maximum(p, q) ** 2
    weights /= max(weights.sum(), _CONFIDENT**2)
    matched = (p > 0) & (q > 0)
    shift, moved = float(weights @ np.abs(p - q)), float(weights @ (1 - overlap(a, b)))
    costs = {
        "distance": Cost(shift + moved, shift + moved),
        "shift": Cost(shift, min(1.0, 2 * shift)),
        "error": Cost(moved, 2 * moved),
        "disagreement": Cost(float(weights @ ~matched), 1.0),
    }
    sure = p >= _CONFIDENT
    labels, nothing = a[sure, LABEL].astype(np.int64), np.zeros(sure.sum())
    return Comparison(costs, [Decided(rule.name, 0, labels, matched[sure], nothing, nothing)])


def _cosine_gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    sizes = np.linalg.norm(a, axis=-1), np.linalg.norm(b, axis=-1)
    cosine = (a * b).sum(axis=-1) / np.maximum(sizes[0] * sizes[1], 1e-300)
    return np.where((sizes[0] == 0) & (sizes[1] == 0), 0.0, np.maximum(0.0, 1 - cosine))


def _embedding(
    a: np.ndarray, b: np.ndarray, whole: tuple[np.ndarray, np.ndarray], pooled: bool
) -> dict[str, Cost]:
    gap = float(_cosine_gap(*whole))
    size, other = float(np.linalg.norm(a)), float(np.linalg.norm(b))
    norm = abs(other - size) / max(size, other, 1e-300)
    costs = {"cosine_gap": Cost(gap, 2 * gap), "norm_error": Cost(norm, 2 * norm)}
    if pooled:
        position = float(_cosine_gap(a, b).mean())
        costs["position_gap"] = Cost(position, 2 * position)
    return costs
