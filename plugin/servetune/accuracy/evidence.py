"""What comparing rows has shown so far, in sums that can be stored and added to later."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from pydantic import BaseModel, PrivateAttr

from servetune.accuracy.compare import DISTANCES, Cost, compare_row, fault
from servetune.accuracy.decisions import Decided
from servetune.accuracy.detections import paired
from servetune.accuracy.neighbours import Pool
from servetune.accuracy.outcomes import Record, mean_of
from servetune.accuracy.rules import Answer, Rule
from servetune.versions import zip_equal

Metric = Callable[[dict[str, np.ndarray], dict[str, np.ndarray]], float]
"""A user's own cost of one row, from the original's and the candidate's outputs by name."""

METRIC = "metric"
NEIGHBOURS = "lost_neighbours"
SEQUENCES = "other_sequences"

_MOST_OUTCOMES = 4096


class Tally(BaseModel):
    """One cost, over the rows."""

    rows: int = 0
    total: float = 0.0
    squares: float = 0.0
    worst: float = 0.0
    could_be: float = 0.0

    def add(self, cost: Cost, typical: bool = True) -> None:
        value = min(cost.value, 1e30)
        self.worst = max(self.worst, value)
        if typical:
            self.rows += 1
            self.total += value
            self.squares += value**2
            self.could_be = max(self.could_be, min(cost.could_be, 1e30))

    @property
    def mean(self) -> float:
        return self.total / max(1, self.rows)

    def bounds(self, z: float) -> tuple[float, float]:
        """A confidence interval for the mean, widened by one more row as bad as could be."""
        extra = self.could_be
        mean, noise = mean_of(self.rows + 1, self.total + extra, self.squares + extra**2)
        return self.mean - z * noise, mean + z * noise


class Evidence(BaseModel):
    """Everything that a verdict rests on.

    A typical row came by chance alone. One that was favoured, for being rare, counts for its
    outcome and as a worst row, but has no weight in a mean.
    """

    rows: int = 0
    """The typical ones."""
    tallies: dict[str, dict[str, Tally]] = {}
    """By output, then by measure."""
    outcomes: dict[str, dict[int, Record]] = {}
    """By reading, then by the original's outcome."""
    widths: dict[str, int] = {}
    """By reading."""
    errors: dict[str, float] = {}
    """By reading, the most that the margin of any one decision has changed."""
    classes: dict[str, dict[int, tuple[int, float]]] = {}
    """Only in what the first gate stored."""
    fault: str | None = None
    _pools: dict[str, Pool] = PrivateAttr(default_factory=dict)

    def add(
        self,
        rules: Sequence[Rule],
        original: Answer,
        candidate: Sequence[np.ndarray],
        rows: Sequence[int] | None = None,
        metric: Metric | None = None,
        *,
        typical: bool = True,
        expected: Mapping[str, float] | None = None,
    ) -> None:
        """Compare the given rows of one call, by default all. Arrays have their rows first.

        An engine that serves comes with the `expected` error of each reading: a decision that
        changes within it is not lost to its outcome. Its neighbours are not sought.
        """
        outputs = paired(rules, original.outputs, candidate)
        faults = [found for output in outputs if (found := fault(*output))]
        if faults:
            self.fault = self.fault or faults[0]
            return
        for row in range(len(candidate[0])) if rows is None else rows:
            self.rows += typical
            mask = None if original.mask is None else original.mask[row]
            for rule, a, b in outputs:
                costs, decisions, embeddings = compare_row(rule, a[row], b[row], mask)
                for measure, cost in costs.items():
                    self._tally(rule.name, measure).add(cost, typical)
                for decided in decisions:
                    self._count(decided, (expected or {}).get(decided.reading, 0.0))
                if embeddings and typical and expected is None:
                    self._pools.setdefault(rule.name, Pool()).add(*embeddings)
            if metric:
                theirs, ours = (
                    {rule.name: array[row] for rule, array in zip_equal(rules, side)}
                    for side in (original.outputs, candidate)
                )
                value = float(metric(theirs, ours))
                if not math.isfinite(value):
                    self.fault = self.fault or f"the metric function returned {value}"
                    return
                self._tally("", METRIC).add(Cost(value, 2 * abs(value)), typical)

    def sequences(self) -> Tally:
        """Of greedy outputs, by whether they changed. Once asked for, a verdict needs some."""
        return self.tallies.setdefault("", {}).setdefault(SEQUENCES, Tally(could_be=1.0))

    def add_sequence(self, same: bool) -> None:
        self.sequences().add(Cost(float(not same), 1.0))

    def share_pools(self, other: Evidence) -> None:
        """Seek neighbours among the other's rows too."""
        self._pools = other._pools

    def search_neighbours(self) -> None:
        """Bring that tally up to date. It is over all rows at once, so it is made anew."""
        for output, pool in self._pools.items():
            if (shares := pool.search()) is not None:
                tally = self.tallies.setdefault(output, {})[NEIGHBOURS] = Tally()
                for share in shares.tolist():
                    tally.add(Cost(share, 2 * share))

    def distances(self) -> list[Tally]:
        """For each output, how far its rows are from the original's."""
        return [t for by in self.tallies.values() for k, t in by.items() if k in DISTANCES]

    def _tally(self, output: str, measure: str) -> Tally:
        measures = self.tallies.setdefault(output, {})
        return measures.get(measure) or measures.setdefault(measure, Tally())

    def _count(self, decided: Decided, expected: float) -> None:
        """The positions of a row that have the same outcome count as one, by their means."""
        reading, width, outcomes, kept, margins, errors = decided
        records, self.widths[reading] = self.outcomes.setdefault(reading, {}), width
        if errors.any():
            self.errors[reading] = max(self.errors.get(reading, 0.0), float(np.abs(errors).max()))
        lost = ~kept & (np.abs(errors) >= expected)
        found, index, sizes = np.unique(outcomes, return_inverse=True, return_counts=True)
        columns = lost, margins, np.maximum(-errors, 0), np.abs(errors)
        means = [(np.bincount(index, column, len(found)) / sizes).tolist() for column in columns]
        for outcome, gone, margin, harm, error in zip_equal(found.tolist(), *means):
            if outcome in records or len(records) < _MOST_OUTCOMES:
                row = Record(1, gone, margin, harm, harm**2, error)
                records[outcome] = records.get(outcome, Record()).plus(row)
