"""Outputs that list what was found in an image. They are compared by matching, not by position."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from servetune.accuracy.rules import Rule
from servetune.versions import zip_equal

Output = tuple[Rule, np.ndarray, np.ndarray]
"""With the original's array and the candidate's."""

SCORE, LABEL = 4, 5
"""The columns of a paired detection, after the four of its box."""

_LEAST_OVERLAP = 0.5


def paired(
    rules: Sequence[Rule], original: Sequence[np.ndarray], candidate: Sequence[np.ndarray]
) -> list[Output]:
    """Every output, with those of a list of detections brought into the same order.

    Boxes, scores and labels become one output, with a line for each detection of either side. On
    the side that lacks it, its score is zero. Masks and the like keep only the matched ones.
    """
    outputs = list(zip_equal(rules, original, candidate))
    found = [output for output in outputs if not output[0].detections]
    for name in dict.fromkeys(rule.detections for rule in rules if rule.detections):
        found += _aligned([output for output in outputs if output[0].detections == name])
    return found


def _aligned(group: Sequence[Output]) -> Iterator[Output]:
    roles = {rule.role: (a, b) for rule, a, b in group}
    if any(len({a.shape[:2] for a in side}) > 1 or len(side[0]) != 1 for side in _sides(group)):
        yield from ((rule.but(role=""), a, b) for rule, a, b in group)  # no list of one image
        return
    a, b = (
        np.column_stack([roles[role][side][0] for role in ("boxes", "scores", "labels")])
        for side in (0, 1)
    )
    ours, theirs = matches(a, b)
    lost, added = np.delete(a, ours, axis=0), np.delete(b, theirs, axis=0)
    for rule, first, second in group:
        if rule.role == "boxes":
            sides = (a[ours], lost, _absent(added)), (b[theirs], _absent(lost), added)
            yield rule, np.vstack(sides[0])[None], np.vstack(sides[1])[None]
        elif not rule.role:
            yield rule, first[:, ours], second[:, theirs]


def _sides(group: Sequence[Output]) -> list[list[np.ndarray]]:
    return [[a for _, a, _ in group], [b for _, _, b in group]]


def _absent(detections: np.ndarray) -> np.ndarray:
    return np.where(np.arange(LABEL + 1) == SCORE, 0, detections)


def matches(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of pairs with one label and half an area in common, the most alike first."""
    shared = np.where(a[:, None, LABEL] == b[:, LABEL], overlap(a[:, None], b), 0)
    ours, theirs = np.nonzero(shared >= _LEAST_OVERLAP)
    gaps = 1 - shared[ours, theirs] + np.abs(a[ours, SCORE] - b[theirs, SCORE])
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for one, other in np.column_stack([ours, theirs])[np.argsort(gaps, kind="stable")].tolist():
        if one not in pairs and other not in taken:
            pairs[one] = other
            taken.add(other)
    return np.fromiter(pairs, int), np.fromiter(pairs.values(), int)


def overlap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union, of boxes given by two corners. Equal boxes with no area have 1."""
    low, high = np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:4], b[..., 2:4])
    both = np.maximum(high - low, 0).prod(axis=-1)
    areas = sum(np.maximum(c[..., 2:4] - c[..., :2], 0).prod(axis=-1) for c in (a, b))
    equal = np.isclose(a[..., :4], b[..., :4], rtol=1e-4, atol=1e-4).all(axis=-1)
    return np.where(equal, 1.0, both / np.maximum(areas - both, 1e-30))
