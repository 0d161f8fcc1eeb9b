"""Pass, refuse or undecided: a pure function of the evidence and the limits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from servetune.accuracy import outcomes
from servetune.accuracy.decisions import is_label_reading, output_of
from servetune.accuracy.evidence import METRIC, NEIGHBOURS, SEQUENCES, Evidence
from servetune.settings import GateSettings

Outcome = Literal["pass", "refuse", "undecided"]

RULES = 2
"""Counts the sets of rules that there have been. An engine that passed an earlier one is gated
again."""
DECISIVE_ROWS, DECISIVE_SEQUENCES = 1000, 100
SAME = 0.05
"""In standard deviations, the most that a row may be off and still be the same answer."""
_FEWEST_ROWS = 32
_GATE_Z = 2.33
_SHADOW_Z = 3.7  # a serving engine is looked at again and again
_MAX_NORM_ERROR = 0.05
_POSITION_SLACK = 5  # times the pooled limit
_WORST_ROW_SLACK = 10  # times the limit of the mean
_LABEL_SLACK = 2  # times the loss of accuracy: about half of all changes are for the better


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
        "other_labels": _Check("same_labels", _LABEL_SLACK * gate.max_accuracy_loss / 100, 1, -1),
        NEIGHBOURS: _Check("neighbours", 1 - gate.min_neighbours, 1, -1),
        "cosine_gap": _Check("cosine", gap, 1, -1, worst=1 - gate.min_row_cosine),
        "position_gap": _Check("position_cosine", _POSITION_SLACK * gap, 1, -1),
        "norm_error": _Check("norm_error", _MAX_NORM_ERROR),
        "error": _Check("error", gate.max_error, worst=_WORST_ROW_SLACK * gate.max_error),
        "unequal": _Check("equal", 1 - gate.min_equal, 1, -1),
        SEQUENCES: _Check("same_sequences", 1 - gate.min_same_sequences, 1, -1),
        METRIC: _Check("metric", gate.max_metric),
    }


def judge(
    evidence: Evidence, gate: GateSettings, *, serving: bool = False, lossless: bool = False
) -> Verdict:
    """Judge a candidate, or with `serving` an engine that has already passed.

    A candidate passes or is refused early only when a confidence bound is clear of the limit;
    from DECISIVE_ROWS on, the estimate decides. A serving engine is refused only by a bound.
    A `lossless` candidate must give the same answer on every row, and a few rows show that.
    """
    evidence.search_neighbours()
    figures: dict[str, float] = {}
    z = _SHADOW_Z if serving else _GATE_Z
    decisive = lossless or (evidence.rows >= DECISIVE_ROWS and not serving)
    findings = list(_means(evidence, gate, z, decisive, figures))
    if lossless:
        findings += _differences(evidence)
    else:
        findings += _outcomes(evidence, outcomes.Limit(1 - gate.min_agreement, z, decisive))
    if evidence.fault:
        return Verdict("refuse", evidence.fault, figures)
    for outcome in ("refuse", "undecided"):
        for found, reason in findings:
            if found == outcome:
                return Verdict(found, f"{reason}, on {evidence.rows} rows", figures)
    if evidence.rows < (1 if lossless else _FEWEST_ROWS):
        return Verdict("undecided", f"only {evidence.rows} held-out rows so far", figures)
    if not (lossless or evidence.tallies):
        return Verdict(
            "undecided", f"all {evidence.rows} held-out rows have empty answers", figures
        )
    return Verdict("pass", f"within every limit on {evidence.rows} held-out rows", figures)


def proves_outcomes(evidence: Evidence, gate: GateSettings) -> bool:
    """Whether every outcome is clear of its limit, whatever the other measures say."""
    return not any(_outcomes(evidence, outcomes.Limit(1 - gate.min_agreement, _GATE_Z, False)))


def _means(
    evidence: Evidence, gate: GateSettings, z: float, decisive: bool, figures: dict[str, float]
) -> Iterator[outcomes.Finding]:
    checks = _checks(gate)
    for output, tallies in evidence.tallies.items():
        for measure, tally in tallies.items():
            if (check := checks.get(measure)) is None:
                continue
            name = f"{output}.{check.figure}".lstrip(".")
            figures[name] = check.shown(tally.mean)
            found = f"{name} is {figures[name]:.4g} against a limit of {check.shown(check.limit):g}"
            enough = decisive and (measure != SEQUENCES or tally.rows >= DECISIVE_SEQUENCES)
            low, high = (tally.mean, tally.mean) if enough else tally.bounds(z)
            if tally.worst > check.worst:
                worst, limit = check.shown(tally.worst), check.shown(check.worst)
                yield "refuse", f"the worst row's {name} is {worst:.4g}, past {limit:g}"
            elif low > check.limit + 1e-12:
                yield "refuse", found
            elif high > check.limit + 1e-12:
                is_far = tally.mean > 2 * check.limit
                yield "undecided", f"{found}, too {'scattered' if is_far else 'close'} to tell"


def _differences(evidence: Evidence) -> Iterator[outcomes.Finding]:
    for output, tallies in evidence.tallies.items():
        if "distance" in tallies and (worst := tallies["distance"].worst) > SAME:
            yield "refuse", f"the worst row's {output} is {worst:.2g} standard deviations off"


def _outcomes(evidence: Evidence, limit: outcomes.Limit) -> Iterator[outcomes.Finding]:
    has_margins = any(evidence.widths.values())
    for reading, records in evidence.outcomes.items():
        width = evidence.widths[reading]
        guessed = is_label_reading(reading) and output_of(reading) in evidence.outcomes
        for found in outcomes.findings(reading, width, records, limit, guessed) if records else ():
            # An integer beside scores is their decision, and their margins say more of it.
            if width or not has_margins or found[0] == "refuse":
                yield found
