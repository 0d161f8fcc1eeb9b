"""What one more run costs an engine, which decides how finely a batch is split."""

from __future__ import annotations

import math

from servetune.backends.runner import Declined
from servetune.model.route import LoadedRoute
from servetune.tuning.judging.race import stopwatch
from servetune.tuning.original.samples import Samples
from servetune.tuning.shapes.resize import tiled

LEAST_COST = 4
_POSITIONS = 256
_TIMINGS = 5
_TRIES = 8


def run_cost(route: LoadedRoute, samples: Samples) -> int:
    """In positions; 0 if it cannot be told. The route must cut, and not split.

    The same rows are run apart and together. Those take about as long, so a busy machine
    interrupts them alike.
    """
    envelope, mask = route.route.envelope, samples.outputs.mask
    assert mask is not None
    batches = (c for c in samples.calls if len(c.hashes) > 1 and envelope.admits(c.shapes))
    for call, _ in zip(batches, range(_TRIES)):
        lengths = call.inputs[mask].count_nonzero(dim=1)
        length, row = map(int, lengths.median(dim=0))
        rows = min(len(lengths), max(4, math.ceil(_POSITIONS / max(1, length))))
        one = [tensor[row : row + 1] if tensor.ndim else tensor for tensor in call.inputs]
        several = tiled(one, tuple((rows, *t.shape[1:]) if t.ndim else () for t in one))
        try:
            times = [
                (sum(stopwatch(route, one) for _ in range(rows)), stopwatch(route, several))
                for _ in range(_TIMINGS)
            ]
        except Declined:
            continue
        apart, together = map(min, zip(*times))
        a_run = (apart - together) / (rows - 1)
        if together > a_run:
            a_position = (together - a_run) / (rows * length)
            return max(LEAST_COST, round(a_run / a_position))
    return 0
