"""Which of two that pass the gate should serve. Accuracy is spent only on speed that shows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

WORTH_ACCURACY = 0.1
"""The share of the handler's time that a less accurate engine must save."""

_CLEARLY_FASTER = 1.03  # to replace an engine of the same build
_SAME_ACCURACY = 1.25  # times the other's distance
_ROUNDING = 1e-3
_NOISE = 0.05  # of the race's resamplings may disagree


class Entrant(NamedTuple):
    """All of them must come from one race."""

    label: str
    ms: np.ndarray
    """Its time a call: the estimate, and then one for each resampling of the race."""
    distance: float = 0.0
    close_share: float = 0.0
    """What the original adds to it for close calls, in units of the original's time."""


class Terms(NamedTuple):
    min_speedup: float
    rest: float
    """What the handler spends outside the module, in units of the original's time."""
    same_build: bool


def objection(
    candidate: Entrant, holder: Entrant | None, original: Entrant, terms: Terms, noise: bool = True
) -> str | None:
    """Why the candidate should not take over. Without `noise`, by the estimates alone."""

    def least(values: np.ndarray) -> float:
        return float(min(values[0], np.quantile(values, _NOISE)) if noise else values[0])

    def saving(faster: Entrant, slower: Entrant) -> np.ndarray:
        after, before = (
            e.ms + (terms.rest + e.close_share) * original.ms for e in (faster, slower)
        )
        return np.asarray(1 - after / before)

    def too_little(rival: Entrant) -> str | None:
        saved = saving(candidate, rival)
        if least(saved) >= WORTH_ACCURACY:
            return None
        unclear = ", within the race's noise" if saved[0] >= WORTH_ACCURACY else ""
        return (
            f"against {rival.label}, which is more accurate, it saves {saved[0]:.0%} of the "
            f"handler's time where {WORTH_ACCURACY:.0%} is needed{unclear} (the original takes "
            f"{1 / (1 + terms.rest):.0%} of it; min_speedup: 0 turns this rule off)"
        )

    def too_slow(rival: Entrant, needed: float) -> str | None:
        times = rival.ms / candidate.ms
        if times[0] >= needed and least(times) >= min(1.0, needed):
            return None
        why = f"where {needed:g} is needed" if times[0] < needed else "within the race's noise"
        return f"only {times[0]:.2f} times as fast as {rival.label}, {why}"

    weighs = terms.min_speedup > 0
    if found := too_slow(original, terms.min_speedup) or (weighs and too_little(original)):
        return found
    if holder is None:
        return None
    if weighs and _is_more_accurate(candidate, holder):
        saved = saving(holder, candidate)
        if least(saved) < WORTH_ACCURACY:
            return None
        return f"{holder.label} saves {saved[0]:.0%} of the handler's time against it"
    if weighs and _is_more_accurate(holder, candidate) and (found := too_little(holder)):
        return found
    return too_slow(holder, _CLEARLY_FASTER if terms.same_build else terms.min_speedup)


def _is_more_accurate(one: Entrant, other: Entrant) -> bool:
    alike = _recipes(one.label) == _recipes(other.label)
    return not alike and other.distance > max(_SAME_ACCURACY * one.distance, _ROUNDING)


def _recipes(label: str) -> set[str]:
    """A `|` joins two engines. What follows a `+` changes only the speed."""
    return {each.partition("+")[0] for each in label.split("|")}
