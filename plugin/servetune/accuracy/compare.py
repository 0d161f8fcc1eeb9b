"""How far one answer is from the original's, row by row.

Every measure is a cost: zero for equal answers. With it comes what the row *could* have cost,
given how far apart the answers are; the confidence bounds allow for one such row not yet seen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from servetune.accuracy.rules import Answer, Rule


class Cost(NamedTuple):
    value: float
    could_be: float


class Comparison(NamedTuple):
    """One row of one output."""

    costs: dict[str, Cost]
    picks: tuple[np.ndarray, np.ndarray] | None = None
    """The original's and the candidate's classes, where the output has fixed classes."""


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
    if rule.kind == "exact":
        return Comparison({"unequal": Cost(float(np.mean(original != candidate)), 1.0)})

    a, b = (_vectors(rule, array) for array in (original, candidate))
    spread = np.array(rule.spread) if len(rule.spread) == a.shape[1] else np.mean(rule.spread)
    error = float(np.sqrt(np.mean(((a - b) / spread) ** 2)))
    costs = {"distance": Cost(error, error)}
    picks = None
    if rule.kind in ("values", "unclear"):
        costs["error"] = Cost(error, 2 * error)
    if rule.kind in ("scores", "unclear"):
        costs |= _scores(rule, a, b)
        if not (rule.masked and original.ndim == 1):
            picks = (a.argmax(axis=1), b.argmax(axis=1))
    if rule.kind == "embedding":
        costs |= _embedding(a, b, pooled=original.ndim == 2)
    return Comparison(costs, picks)


def distances(
    rules: Sequence[Rule], original: Answer, candidate: Sequence[np.ndarray]
) -> list[float]:
    """For each output, the error of a whole call in spreads: the median of its rows.

    Infinite where there is a fault. This is the check for a handful of calls, too few for the
    gate: corners and spot checks.
    """
    result = []
    for rule, a, b in zip(rules, original.outputs, candidate, strict=True):
        if fault(rule, a, b):
            result.append(np.inf)
            continue
        masks = [None] * len(a) if original.mask is None else original.mask
        rows = [compare_row(rule, *row).costs for row in zip(a, b, masks, strict=True)]
        found = [cost.value for row in rows for k, cost in row.items() if k in _DISTANCES]
        result.append(float(np.median(found)) if found else 0.0)
    return result


_DISTANCES = ("distance", "unequal")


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


def _cosine_gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    sizes = np.linalg.norm(a, axis=-1), np.linalg.norm(b, axis=-1)
    cosine = (a * b).sum(axis=-1) / np.maximum(sizes[0] * sizes[1], 1e-300)
    return np.where((sizes[0] == 0) & (sizes[1] == 0), 0.0, np.maximum(0.0, 1 - cosine))


def _embedding(a: np.ndarray, b: np.ndarray, pooled: bool) -> dict[str, Cost]:
    whole_a, whole_b = (x.mean(axis=0) if pooled else x.ravel() for x in (a, b))
    gap = float(_cosine_gap(whole_a, whole_b))
    size, other = float(np.linalg.norm(a)), float(np.linalg.norm(b))
    norm = abs(other - size) / max(size, other, 1e-300)
    costs = {"cosine_gap": Cost(gap, 2 * gap), "norm_error": Cost(norm, 2 * norm)}
    if pooled:
        position = float(_cosine_gap(a, b).mean())
        costs["position_gap"] = Cost(position, 2 * position)
    return costs
