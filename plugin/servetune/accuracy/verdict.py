"""Pass, refuse or undecided: a pure function of the evidence and the limits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from servetune.accuracy.evidence import METRIC, Evidence
from servetune.settings import GateSettings

Outcome = Literal["pass", "refuse", "undecided"]

DECISIVE_ROWS = 1000
_FEWEST_ROWS = 32
_GATE_Z = 2.33
_SHADOW_Z = 3.7  # a serving engine is looked at again and again
_MAX_NORM_ERROR = 0.05
_POSITION_SLACK = 5  # times the pooled limit
_WORST_ROW_SLACK = 10  # times the limit of the mean
_CLASS_AGREEMENT = 0.75
_CLASS_ROWS = 5  # for a class to count at all
_CLASS_DECISIVE_ROWS = 30


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str
    figures: dict[str, float]


class _Check(NamedTuple):
    """A limit on the mean of a cost, and how to show both: as `offset + scale * cost`."""

    figure: str
    limit: float
    offset: float = 0.0
    scale: float = 1.0
    worst: float = math.inf

    def shown(self, cost: float) -> float:
        return round(self.offset + self.scale * cost, 5)


def _checks(gate: GateSettings) -> dict[str, _Check]:
    gap = 1 - gate.min_cosine
    return {
        "loss": _Check("estimated_loss_points", gate.max_accuracy_loss / 100, scale=100),
        "disagreement": _Check("agreement", 1 - gate.min_agreement, 1, -1),
        "shift": _Check("probability_shift", gate.max_probability_shift),
        "cosine_gap": _Check("cosine", gap, 1, -1, worst=1 - gate.min_row_cosine),
        "position_gap": _Check("position_cosine", _POSITION_SLACK * gap, 1, -1),
        "norm_error": _Check("norm_error", _MAX_NORM_ERROR),
        "error": _Check("error", gate.max_error, worst=_WORST_ROW_SLACK * gate.max_error),
        "unequal": _Check("equal", 1 - gate.min_equal, 1, -1),
        METRIC: _Check("metric", gate.max_metric),
    }


def judge(evidence: Evidence, gate: GateSettings, *, serving: bool = False) -> Verdict:
    """Judge a candidate, or with `serving` an engine that has already passed.

    A candidate passes or is refused early only when a confidence bound is clear of the limit;
    from DECISIVE_ROWS on, the estimate decides. A serving engine is refused only by a bound.
    """
    figures: dict[str, float] = {}
    findings = list(_findings(evidence, gate, serving, figures))
    if evidence.fault:
        return Verdict("refuse", evidence.fault, figures)
    for outcome in ("refuse", "undecided"):
        for found, reason in findings:
            if found == outcome:
                return Verdict(found, f"{reason}, on {evidence.rows} rows", figures)
    if evidence.rows < _FEWEST_ROWS:
        return Verdict("undecided", f"only {evidence.rows} held-out rows so far", figures)
    return Verdict("pass", f"within every limit on {evidence.rows} held-out rows", figures)


def _findings(
    evidence: Evidence, gate: GateSettings, serving: bool, figures: dict[str, float]
) -> Iterator[tuple[Outcome, str]]:
    z = _SHADOW_Z if serving else _GATE_Z
    decisive = evidence.rows >= DECISIVE_ROWS and not serving
    checks = _checks(gate)
    for output, tallies in evidence.tallies.items():
        for measure, tally in tallies.items():
            if (check := checks.get(measure)) is None:
                continue
            name = f"{output}.{check.figure}".lstrip(".")
            figures[name] = check.shown(tally.mean)
            found = f"{name} is {figures[name]:.4g} against a limit of {check.shown(check.limit):g}"
            low, high = (tally.mean, tally.mean) if decisive else tally.bounds(z)
            if tally.worst > check.worst:
                worst, limit = check.shown(tally.worst), check.shown(check.worst)
                yield "refuse", f"the worst row's {name} is {worst:.4g}, past {limit:g}"
            elif low > check.limit + 1e-12:
                yield "refuse", found
            elif high > check.limit + 1e-12:
                yield "undecided", f"{found}, too close to tell"
    floor = min(_CLASS_AGREEMENT, gate.min_agreement)
    for output, classes in evidence.classes.items():
        # With many classes, some small one looks bad by chance: ask more of the bound.
        strict = z + math.sqrt(2 * math.log(max(1, len(classes) / 2))) / 2
        for label, (rows, agreed) in classes.items():
            if rows < _CLASS_ROWS or agreed / rows >= floor:
                continue
            found = f"class {label} of {output} is kept in {agreed:.0f} of its {rows} rows"
            if _wilson_upper(agreed / rows, rows, strict) < floor:
                yield "refuse", found
            elif not decisive:
                yield "undecided", found
            elif rows >= _CLASS_DECISIVE_ROWS:
                yield "refuse", found


def _wilson_upper(share: float, rows: int, z: float) -> float:
    margin = z * math.sqrt(share * (1 - share) / rows + z**2 / (4 * rows**2))
    return (share + z**2 / (2 * rows) + margin) / (1 + z**2 / rows)
