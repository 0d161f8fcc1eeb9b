"""The decisions that scores stand for, and the margin by which each was made.

Read as classes, a line of scores makes one decision: its outcome is the top class, and its margin
the lead over the next. Read as labels, each score makes its own: outcome `2 * label + is_on`, with
the distance from the threshold as margin. Margins are in logits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from servetune.accuracy.rules import Rule

FEW = 20
"""Up to this many classes or labels, every outcome must prove itself."""

TOSS_UP = 0.1
"""A margin below this is a probability of 47.5% to 52.5%."""

_LABELS = " as labels"
_WIDEST = 30.0  # past this margin, a change decides nothing
_LEAST_PROBABILITY = 1e-12
_LEAST_SIGMOID = 1e-5  # FP32 cannot tell apart values much nearer to 1


class Decided(NamedTuple):
    """The decisions in one row of one output, under one reading."""

    reading: str
    width: int
    """The number of classes or labels; 0 for integers, which could be anything."""
    outcomes: np.ndarray
    """The original's."""
    kept: np.ndarray
    margins: np.ndarray
    errors: np.ndarray
    """What the candidate adds to each margin. It is below zero where the margin shrinks."""


def label_reading(rule: Rule) -> str:
    """The name of an output that is read as labels. Read as classes, it has its own."""
    return f"{rule.name}{_LABELS}"


def is_label_reading(reading: str) -> bool:
    return reading.endswith(_LABELS)


def output_of(reading: str) -> str:
    return reading.removesuffix(_LABELS)


def outcome_name(reading: str, outcome: int) -> str:
    if is_label_reading(reading):
        state = "on" if outcome % 2 else "off"
        return f"label {outcome // 2} of {output_of(reading)}, when {state},"
    return f"class {outcome} of {reading}"


def class_logits(rule: Rule, scores: np.ndarray) -> np.ndarray:
    if rule.probabilities:
        return np.log(np.maximum(scores, _LEAST_PROBABILITY))
    return label_logits(rule, scores)


def label_logits(rule: Rule, scores: np.ndarray) -> np.ndarray:
    if not rule.sigmoids:
        return scores
    scores = np.clip(scores, _LEAST_SIGMOID, 1 - _LEAST_SIGMOID)
    return np.log(scores / (1 - scores))


def decided(rule: Rule, original: np.ndarray, candidate: np.ndarray) -> Iterator[Decided]:
    """Of two matrices with a line for each position."""
    width = original.shape[1]
    if rule.picks_class and width > 1:
        top = original.argmax(axis=1)
        before, after = (_lead(class_logits(rule, x), top) for x in (original, candidate))
        kept = candidate.argmax(axis=1) == top
        yield Decided(rule.name, width, top, kept, before, after - before)
    if rule.picks_labels:
        a, b = (label_logits(rule, x).clip(-_WIDEST, _WIDEST) for x in (original, candidate))
        on = a > 0
        outcomes, errors = 2 * np.arange(width) + on, np.where(on, b - a, a - b)
        # Of many labels nearly all are off, and far from their threshold.
        counted = np.full(on.shape, True) if width <= FEW else on
        kept = (b > 0) == on
        parts = (x[counted] for x in (outcomes, kept, np.abs(a), errors))
        yield Decided(label_reading(rule), width, *parts)


def _lead(logits: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Of the given class in each line, over the best of the others."""
    lines, others = np.arange(len(logits)), logits.copy()
    others[lines, classes] = -np.inf
    return np.clip(logits[lines, classes] - others.max(axis=1), -_WIDEST, _WIDEST)


def narrowest(rule: Rule, scores: np.ndarray) -> Iterator[tuple[str, float, list[int]]]:
    """For each reading of a matrix of scores: its name, the least margin, and the outcomes."""
    width = scores.shape[1]
    if rule.picks_class and width > 1:
        best = class_logits(rule, np.partition(scores, -2)[:, -2:])
        yield rule.name, float((best[:, 1] - best[:, 0]).min()), scores.argmax(axis=1).tolist()
    if rule.picks_labels:
        logits = label_logits(rule, scores)
        on = logits > 0
        outcomes = np.arange(0, 2 * width, 2) + on
        counted = outcomes.ravel() if width <= FEW else outcomes[on]
        yield label_reading(rule), float(np.abs(logits).min()), counted.tolist()
