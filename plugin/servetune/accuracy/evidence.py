"""What comparing rows has shown so far, in sums that can be stored and added to later."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from pydantic import BaseModel

from servetune.accuracy.compare import Cost, compare_row, fault
from servetune.accuracy.rules import Answer, Rule

Metric = Callable[[dict[str, np.ndarray], dict[str, np.ndarray]], float]
"""A user's own cost of one row, from the original's and the candidate's outputs by name."""

METRIC = "metric"


class Tally(BaseModel):
    """One cost, over the rows."""

    rows: int = 0
    total: float = 0.0
    squares: float = 0.0
    worst: float = 0.0
    could_be: float = 0.0

    def add(self, cost: Cost) -> None:
        value = min(cost.value, 1e30)
        self.rows += 1
        self.total += value
        self.squares += value**2
        self.worst = max(self.worst, value)
        self.could_be = max(self.could_be, min(cost.could_be, 1e30))

    @property
    def mean(self) -> float:
        return self.total / max(1, self.rows)

    def bounds(self, z: float) -> tuple[float, float]:
        """A confidence interval for the mean, widened by one more row as bad as could be."""
        rows = self.rows + 1
        mean = (self.total + self.could_be) / rows
        variance = max(0.0, (self.squares + self.could_be**2) / rows - mean**2)
        margin = z * math.sqrt(variance / rows)
        return self.mean - margin, mean + margin


class Evidence(BaseModel):
    """Everything that a verdict rests on."""

    rows: int = 0
    tallies: dict[str, dict[str, Tally]] = {}
    """By output, then by measure."""
    classes: dict[str, dict[int, tuple[int, float]]] = {}
    """By output, then by the original's class: rows, and how many of them agreed."""
    fault: str | None = None

    def add(
        self,
        rules: Sequence[Rule],
        original: Answer,
        candidate: Sequence[np.ndarray],
        rows: Sequence[int] | None = None,
        metric: Metric | None = None,
    ) -> None:
        """Compare the given rows of one call, by default all. Arrays have their rows first."""
        outputs = list(zip(rules, original.outputs, candidate, strict=True))
        faults = [found for output in outputs if (found := fault(*output))]
        if faults:
            self.fault = self.fault or faults[0]
            return
        for row in range(len(candidate[0])) if rows is None else rows:
            self.rows += 1
            mask = None if original.mask is None else original.mask[row]
            for rule, a, b in outputs:
                costs, picks = compare_row(rule, a[row], b[row], mask)
                for measure, cost in costs.items():
                    self._tally(rule.name, measure).add(cost)
                if picks is not None:
                    self._count_classes(rule.name, *picks)
            if metric:
                value = float(
                    metric(
                        {rule.name: a[row] for rule, a, _ in outputs},
                        {rule.name: b[row] for rule, _, b in outputs},
                    )
                )
                if not math.isfinite(value):
                    self.fault = self.fault or f"the metric function returned {value}"
                    return
                self._tally("", METRIC).add(Cost(value, 2 * abs(value)))

    def _tally(self, output: str, measure: str) -> Tally:
        measures = self.tallies.setdefault(output, {})
        return measures.get(measure) or measures.setdefault(measure, Tally())

    def _count_classes(self, output: str, original: np.ndarray, candidate: np.ndarray) -> None:
        counts = self.classes.setdefault(output, {})
        for label in np.unique(original).tolist():
            rows, agreed = counts.get(label, (0, 0.0))
            counts[label] = rows + 1, agreed + float(np.mean(candidate[original == label] == label))
