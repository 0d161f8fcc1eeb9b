"""Which samples to keep: a bounded random sample that favours recent calls.

Each call draws a priority, the time plus Gumbel noise, and the highest priorities are kept.
That is weighted sampling without replacement in which a call's weight halves every hour, and
the samples of several workers merge by simply keeping the highest again.

A call with a rare outcome, or one that an engine turned away, has more weight. Its entry says how
much, so that the calls that chance alone would have kept can still be told from the others.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

HALF_LIFE = 3600.0
PER_CLASS = 4  # samples that each class of shapes keeps, however rare it is


class Entry(NamedTuple):
    """What is known of a stored sample without opening it: all of it is in the file's name."""

    digest: str
    shape_class: str
    rows: int
    new_rows: int
    """Rows that its worker had not seen before."""
    size: int
    time: float
    priority: float
    boost: float = 0.0
    """The logarithm of its weight, which is a part of `priority`."""

    @property
    def chance(self) -> float:
        """The priority that it would have with no boost."""
        return self.priority - self.boost

    @property
    def name(self) -> str:
        first = f"{self.digest}~{self.boost}" if self.boost else self.digest
        return (
            "_".join(map(str, (first, *self[1:5])))
            + f"_{self.time:.3f}_{self.priority:.3f}.safetensors"
        )

    @classmethod
    def parse(cls, name: str) -> Entry | None:
        """The inverse of `name`; None for a file that is no sample."""
        try:
            first, kind, *numbers, time, rank = name.removesuffix(".safetensors").split("_")
            digest, _, boost = first.partition("~")
            rows, new, size = map(int, numbers)
            return cls(digest, kind, rows, new, size, float(time), float(rank), float(boost or 0))
        except ValueError:
            return None


def priority(now: float, uniform: float) -> float:
    """The priority of a call at time `now`, given a random number in [0, 1)."""
    return now * (math.log(2) / HALF_LIFE) - math.log(-math.log(uniform or 1e-300))


def least_chance(entries: Iterable[Entry]) -> float:
    """Entries whose `chance` is at least this are a fair sample of the traffic."""
    rank_in_class: Counter[str] = Counter()
    least = -math.inf
    for entry in sorted(entries, key=lambda entry: -entry.priority):
        rank_in_class[entry.shape_class] += 1
        if rank_in_class[entry.shape_class] > PER_CLASS:
            least = entry.priority
    return least


def select(
    entries: Iterable[Entry], *, max_rows: int, max_bytes: int, oldest: float
) -> tuple[list[Entry], float]:
    """The entries to keep, and the priority that a new one needs in order to be kept."""
    ranked = sorted((e for e in entries if e.time >= oldest), key=lambda e: -e.priority)
    rank_in_class: Counter[str] = Counter()
    digests = set()
    ordered = []
    for entry in ranked:
        if entry.digest not in digests:
            digests.add(entry.digest)
            rank_in_class[entry.shape_class] += 1
            ordered.append((min(rank_in_class[entry.shape_class], PER_CLASS + 1), entry))
    ordered.sort(key=lambda pair: pair[0])

    kept: list[Entry] = []
    rows = size = 0
    threshold = -math.inf
    for rank, entry in ordered:
        if rows + entry.rows <= max_rows and size + entry.size <= max_bytes:
            kept.append(entry)
            rows, size = rows + entry.rows, size + entry.size
        elif rank > PER_CLASS:
            threshold = entry.priority
            break
    return kept, threshold
