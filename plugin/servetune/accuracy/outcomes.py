"""What each outcome loses: the share of its rows that a candidate gives to another.

Counting says little of a rare outcome: ten rows with no flip allow a loss of a third. But every row
also shows how much of its margin the candidate takes away. If margins near zero are no more
frequent than in an exponential distribution, and a trained model's are rarer, then the loss is
at most the mean margin taken over the mean margin. Either bound may pass an outcome. So may
errors too small to change anything but a toss-up, which is a close call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from servetune.accuracy.decisions import FEW, TOSS_UP, is_label_reading, outcome_name
from servetune.versions import zip_equal

Finding = tuple[Literal["refuse", "undecided"], str]

_UNSEEN_HARM = 10  # times the mean over all outcomes: what a row not yet seen may suffer
_UNSEEN_OUTCOME = 3  # times that, where none of the rows has the outcome
_DECISIVE_ROWS = 200
_DECISIVE_Z = 1.64
_FEWEST_LOST = 3
_RARE_ROWS = 30
_ONE_OF_MANY = 0.25  # what a single outcome may lose where there are many
_FEWEST_ROWS = 5
_STRAY_MARGIN = 1.0


class Record(NamedTuple):
    """Sums over the rows in which the original gave one outcome. Harm is margin taken away."""

    rows: int = 0
    lost: float = 0.0
    margin: float = 0.0
    harm: float = 0.0
    squares: float = 0.0
    error: float = 0.0
    """The most that a row's margin has changed, in either direction."""

    def plus(self, other: Record) -> Record:
        sums = (a + b for a, b in zip_equal(self[1:-1], other[1:-1]))
        return Record(self.rows + other.rows, *sums, error=max(self.error, other.error))  # type: ignore[misc]


def pooled(records: Iterable[Record]) -> Record:
    return functools.reduce(Record.plus, records, Record())


class Limit(NamedTuple):
    loss: float
    z: float
    decisive: bool
    """There are enough rows overall for an outcome that none of them has to be left aside."""


def findings(
    reading: str, width: int, records: Mapping[int, Record], limit: Limit, guessed: bool = False
) -> Iterator[Finding]:
    """Why the outcomes of one reading of an output do not pass. `guessed` labels may be classes."""
    whole = pooled(records.values())
    if (width or len(records)) > FEW:
        yield from _many(reading, records, whole, limit)
        return
    for outcome, record in records.items():
        if not (guessed and _is_stray(record, whole)):
            yield from _one(outcome_name(reading, outcome), record, whole, limit)
    possible = range(2 * width if is_label_reading(reading) else width)
    unseen = [outcome_name(reading, outcome) for outcome in possible if outcome not in records]
    if not width and len(records) < 2:
        unseen = [f"any other value of {reading}"]
    if unseen and not limit.decisive and _most_by_margin(Record(), whole, limit.z) > limit.loss:
        yield "undecided", f"{unseen[0]} has no row yet"


def _is_stray(record: Record, whole: Record) -> bool:
    """A class's logit now and then just crosses zero. With no sign of harm, that needs no proof."""
    harmed = record.lost or record.harm / record.rows > _UNSEEN_HARM * whole.harm / whole.rows
    return not harmed and record.margin / record.rows < _STRAY_MARGIN


def _one(name: str, record: Record, whole: Record, limit: Limit) -> Iterator[Finding]:
    rows, share = record.rows, record.lost / record.rows
    found = f"{name} is kept in {rows - record.lost:.0f} of its {rows} rows"
    least = _wilson(share, rows, limit.z)[0]
    most = _wilson(share, rows, _DECISIVE_Z if limit.decisive else limit.z)[1]
    settled = limit.decisive and rows >= _DECISIVE_ROWS
    if share > limit.loss + 1e-12:
        clear = max(least, _least_by_margin(record, limit.z)) > limit.loss
        yield "refuse" if settled or (clear and record.lost >= _FEWEST_LOST) else "undecided", found
    elif not settled and min(most, _most_by_margin(record, whole, limit.z)) > limit.loss:
        yield "undecided", f"{found}, too few to tell"


def _many(
    reading: str, records: Mapping[int, Record], whole: Record, limit: Limit
) -> Iterator[Finding]:
    """No sample holds enough of each. The rare ones pass together, and any one can refuse."""
    most = max(_ONE_OF_MANY, limit.loss)
    # Some small one looks bad by chance: ask more of the bound.
    strict = limit.z + math.sqrt(2 * math.log(max(1, len(records) / 2))) / 2
    for outcome, record in records.items():
        rows, share = record.rows, record.lost / record.rows
        if share <= limit.loss:
            continue
        name = outcome_name(reading, outcome)
        found = f"{name} is kept in {rows - record.lost:.0f} of its {rows} rows"
        others = (whole.harm - record.harm) / max(1, whole.rows - rows)
        singled_out = record.lost >= 2 and record.harm / rows > _UNSEEN_HARM * others > 0
        least = _wilson(share, rows, strict)[0]
        lossy = rows >= _FEWEST_ROWS and share > most
        settled = rows >= _RARE_ROWS and (least > limit.loss or (lossy and limit.decisive))
        if singled_out or settled or (lossy and least > most):
            yield "refuse", found
        elif lossy and not limit.decisive:
            yield "undecided", found
    rare = pooled(record for record in records.values() if record.rows < _RARE_ROWS)
    if rare.rows:
        yield from _one(f"a rare outcome of {reading}", rare, whole, limit)


def _most_by_margin(record: Record, whole: Record, z: float) -> float:
    """Widened by one more row, with no margin and as much harm as could be."""
    could_be = max(2 * record.error, _UNSEEN_HARM * whole.harm / whole.rows)
    margin = record.margin / (record.rows + 1)
    if not record.rows:
        margin = whole.margin / whole.rows / 2
        could_be = _UNSEEN_OUTCOME * max(could_be, whole.error)
    if margin <= 0:
        return math.inf
    caution = _UNSEEN_OUTCOME if 0 < record.rows < _FEWEST_ROWS else 1
    if caution * could_be < min(TOSS_UP, margin / 2):  # only toss-ups could change
        return 0.0
    mean, noise = mean_of(record.rows + 1, record.harm + could_be, record.squares + could_be**2)
    return (mean + z * noise) / margin


def _least_by_margin(record: Record, z: float) -> float:
    mean, noise = mean_of(record.rows, record.harm, record.squares)
    return (mean - z * noise) * record.rows / record.margin if record.margin > 0 else 0.0


def mean_of(rows: int, total: float, squares: float) -> tuple[float, float]:
    """And its standard error."""
    mean = total / rows
    return mean, math.sqrt(max(0.0, squares / rows - mean**2) / rows)


def _wilson(share: float, rows: int, z: float) -> tuple[float, float]:
    middle, scale = share + z**2 / (2 * rows), 1 + z**2 / rows
    margin = z * math.sqrt(max(0.0, share * (1 - share)) / rows + z**2 / (4 * rows**2))
    return (middle - margin) / scale, (middle + margin) / scale
