"""What the two archives answered, and how fast: plain data and pure functions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from servetune.hosts.torchserve.client import Reply

ENGINE_HEADER = "X-ServeTune-Engine"


@dataclass(frozen=True)
class Side:
    """One archive's part of the comparison. `accuracy` is a share, if labels allow one."""

    median_ms: float
    p95_ms: float
    accuracy: float | None


@dataclass(frozen=True)
class Comparison:
    """`likeness` is the share of equal labels, or for embeddings the mean cosine."""

    requests: int
    before: Side
    after: Side
    engine_share: float
    likeness: float
    classifier: bool


def class_names(labels: Sequence[str], classes: Mapping[int, str]) -> list[str | None] | None:
    """The model's class for each label, by name or by number, unless most labels match none."""
    by_name = {name.casefold(): name for name in classes.values()}

    def match(label: str) -> str | None:
        with suppress(ValueError, KeyError):
            return by_name.get(label.casefold()) or classes[float(label)]  # type: ignore[index]
        return None

    names = [match(label) for label in labels]
    matched = sum(name is not None for name in names)
    return names if matched > 0.9 * sum(map(bool, labels)) else None


def compare(
    before: Sequence[Reply], after: Sequence[Reply], truth: Sequence[str | None] | None
) -> Comparison | None:
    """Compare the replies to the same texts, leaving out those that failed on either side."""
    rows = [at for at in range(len(before)) if before[at].status == after[at].status == 200]
    if not rows:
        return None
    old, new = ([side[at].json() for at in rows] for side in (before, after))
    classifier = isinstance(old[0], dict)

    def side(replies: Sequence[Reply], answers: list[Any]) -> Side:
        median, p95 = np.percentile([1000 * replies[at].seconds for at in rows], [50, 95])
        hits = [
            answer["label"] == truth[at]
            for at, answer in zip(rows, answers, strict=True)
            if truth and truth[at]
        ]
        return Side(float(median), float(p95), sum(hits) / len(hits) if hits else None)

    def alike(one: Any, other: Any) -> float:
        if classifier:
            return float(one["label"] == other["label"])
        return float(np.dot(one, other)) / (math.hypot(*one) * math.hypot(*other) or 1)

    by_engine = sum(after[at].headers.get(ENGINE_HEADER, "original") != "original" for at in rows)
    return Comparison(
        requests=len(rows),
        before=side(before, old),
        after=side(after, new),
        engine_share=by_engine / len(rows),
        likeness=sum(map(alike, old, new)) / len(rows),
        classifier=classifier,
    )
