"""Whether traffic has moved since the last build. Pure functions."""

from __future__ import annotations

import math

from servetune.data import Data

OUTSIDE_PROFILES = "shape outside the profiles"
OUTSIDE_RANGE = "values outside the calibrated range"
NOT_FINITE = "engine gave NaN or infinity"
SATURATED = "a quantized activation saturated"
CLOSE_CALL = "close call"

_MORE_MISSES = 0.05
_MIX_MOVED = 0.35


class Window(Data):
    """A run of calls: its mix of shapes, and the share that the engine turned away."""

    calls: int = 0
    mix: dict[str, float] = {}
    misses: dict[str, float] = {}
    start: float = 0.0


def drift(built_for: Window, now: Window) -> str | None:
    """Why an engine built for one run of calls no longer suits another, or None.

    Each limit is widened by the sampling noise of the shorter run, so that steady traffic never
    counts as drift.
    """
    calls = max(1, min(built_for.calls, now.calls))
    for reason, cause in (
        (OUTSIDE_PROFILES, "traffic left the profiles"),
        (OUTSIDE_RANGE, "values left the calibrated range"),
        (NOT_FINITE, "values overflow the engine"),
        (SATURATED, "activations left the calibrated range"),
    ):
        before = built_for.misses.get(reason, 0.0)
        noise = 3 * math.sqrt(before * (1 - before) / calls)
        if now.misses.get(reason, 0.0) - before > _MORE_MISSES + noise:
            return cause
    classes = built_for.mix.keys() | now.mix.keys()
    moved = sum(abs(built_for.mix.get(c, 0.0) - now.mix.get(c, 0.0)) for c in classes) / 2
    if built_for.mix and moved > _MIX_MOVED + 0.5 * math.sqrt(len(classes) / calls):
        return "the shape mix moved"
    return None
