"""How often a worker turns to the store. None of it depends on the number of workers."""

from __future__ import annotations

from typing import NamedTuple


class Pace(NamedTuple):
    """In seconds."""

    poll: float
    """For how long `current`, the ledger and the lease are taken to be unchanged."""
    beat: float
    """Between heartbeats that differ only in their counters."""
    counts: float
    status: float
    listing: float
    per_sample: float
    """Of the time between two listings: a long one costs more, and tells less."""


LOCAL = Pace(poll=0, beat=0, counts=5, status=5, listing=3, per_sample=1 / 1500)
REMOTE = Pace(poll=5, beat=10, counts=30, status=30, listing=5, per_sample=1 / 15)
