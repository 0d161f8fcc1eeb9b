"""The decisions that scores stand for, and the margin by which each was made.

Read as classes, a line of scores makes one decision: its outcome is the top class, and its margin
the lead over the next. Read as labels, each score makes its own: outcome `2 * label + is_on`, with
the distance from the threshold as margin. Margins are in logits.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from servetune.accuracy.rules import Rule

FEW = 20
"""Up to this many classes or labels, every outcome must prove itself."""

TOSS_UP = 0.1
"""A margin below this is a probability of 47.5% to 52.5%."""

_LABELS = " as labels"
_MOST_ON = 64  # labels of one call that are counted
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


def narrowest(rule: Rule, scores: np.ndarray) -> list[tuple[str, float, list[int]]]:
    """For each reading of a matrix of scores: its name, the least margin, and the outcomes.

    Every call pays for this.
    """
    lines, width = scores.shape
    if lines == 1 and width <= FEW and not (rule.probabilities or rule.sigmoids):
        return _narrowest_of_few(rule, scores.tolist()[0])
    found = []
    if rule.picks_class and width > 1:
        top, others, index = scores.argmax(axis=1), scores.copy(), np.arange(lines)
        others[index, top] = -np.inf
        lead = class_logits(rule, scores[index, top]) - class_logits(rule, others.max(axis=1))
        found.append((rule.name, float(lead.min()), top.tolist()))
    if rule.picks_labels:
        logits = label_logits(rule, scores)
        on = logits > 0
        outcomes = 2 * np.flatnonzero(on.any(axis=0))[:_MOST_ON] + 1
        if width <= FEW:
            outcomes = np.concatenate([outcomes, 2 * np.flatnonzero(~on.all(axis=0))])
        found.append((label_reading(rule), float(np.abs(logits).min()), outcomes.tolist()))
    return found


def close_lines(rule: Rule, scores: np.ndarray, errors: Mapping[str, float]) -> np.ndarray:
    """Whether each line of a matrix of scores has a margin within its reading's error."""
    close = np.zeros(len(scores), bool)
    if rule.picks_class and scores.shape[1] > 1:
        lead = _lead(class_logits(rule, scores), scores.argmax(axis=1))
        close |= lead < errors.get(rule.name, 0)
    if rule.picks_labels:
        margins = np.abs(label_logits(rule, scores)).min(axis=1)
        close |= margins < errors.get(label_reading(rule), 0)
    return close


def _narrowest_of_few(rule: Rule, logits: list[float]) -> list[tuple[str, float, list[int]]]:
    """On one short line, Python is several times as fast as NumPy."""
    found = []
    if rule.picks_class and len(logits) > 1:
        second, first = sorted(logits)[-2:]
        found.append((rule.name, first - second, [logits.index(first)]))
    if rule.picks_labels:
        outcomes = [2 * label + (logit > 0) for label, logit in enumerate(logits)]
        found.append((label_reading(rule), min(map(abs, logits)), outcomes))
    return found
