"""Whether two responses say the same: numbers within a tolerance, and all else exactly."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

TOLERANCE = 0.05

_FEWEST_RANKED, _FURTHEST_MOVE = 3, 50


class Difference(NamedTuple):
    where: str
    before: str
    after: str
    numeric: bool = False
    """Whether only a number has moved, and no label, text or structure has changed."""

    @property
    def place(self) -> str:
        return f" in {self.where}" if self.where else ""


def difference(before: bytes, after: bytes, tolerance: float = TOLERANCE) -> Difference | None:
    """The first of the graver kind. A body that is no JSON must be the same, byte for byte."""
    if before == after:
        return None
    try:
        return min(
            _walk(json.loads(before), json.loads(after), "", tolerance),
            key=lambda d: d.numeric,
            default=None,
        )
    except (ValueError, RecursionError, OverflowError):
        start = next((i for i, (a, b) in enumerate(zip(before, after)) if a != b), 0)
        old, new = (
            _brief(b[max(0, start - 20) :][:400].decode(errors="replace")) for b in (before, after)
        )
        return Difference("", old, new)


def _walk(old: Any, new: Any, where: str, tolerance: float) -> Iterator[Difference]:
    if isinstance(old, dict) and isinstance(new, dict):
        if (leader := _leader(old)) and (other := _leader(new)) and leader != other:
            yield Difference(where, f"{_brief(leader)} leads", f"{_brief(other)} leads")
        elif old.keys() != new.keys():
            lost, gained = ([key for key in a if key not in b] for a, b in ((old, new), (new, old)))
            yield Difference(where, f"with {_brief(lost)}", f"with {_brief(gained)}")
        else:
            for key in old:
                yield from _walk(old[key], new[key], f"{where}.{key}".lstrip("."), tolerance)
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield Difference(where, f"{len(old)} items", f"{len(new)} items")
        elif _are_reals(*old, *new) and len(old) > 1:
            if not _is_near(old, new, tolerance):
                at = max(range(len(old)), key=lambda at: _gap(old[at], new[at]))
                yield Difference(f"{where}[{at}]", _brief(old[at]), _brief(new[at]), numeric=True)
        else:
            if _is_ranking(old) and _is_ranking(new):
                new = _matched(old, new, tolerance)
            for at, pair in enumerate(zip(old, new)):
                yield from _walk(*pair, f"{where}[{at}]", tolerance)
    elif _are_reals(old, new):
        if _gap(old, new) > tolerance * max(1.0, _size(old)):
            yield Difference(where, _brief(old), _brief(new), numeric=True)
    elif old != new or type(old) is not type(new):
        yield Difference(where, _brief(old), _brief(new))


def _is_ranking(items: list[Any]) -> bool:
    """Of things by a falling score, such as detections, of which near equals may swap places."""
    if len(items) < _FEWEST_RANKED or not all(isinstance(item, dict) for item in items):
        return False
    columns = ([item.get(key) for item in items] for key in items[0])
    return any(_are_reals(*scores) and scores == sorted(scores, reverse=True) for scores in columns)


def _matched(old: list[Any], new: list[Any], tolerance: float) -> list[Any]:
    """`new`, with each item moved up to the place of an old one that it equals."""
    new = list(new)
    for at, item in enumerate(old):
        near = range(at, min(len(new), at + _FURTHEST_MOVE))
        other = next((i for i in near if not any(_walk(item, new[i], "", tolerance))), at)
        new.insert(at, new.pop(other))
    return new


def _are_reals(*values: object) -> bool:
    """Whole numbers alone are labels, ids or counts."""
    kinds = set(map(type, values))
    return float in kinds and kinds <= {int, float}


def _leader(scores: dict[str, Any]) -> str | None:
    """Where the keys are labels with their probabilities, as in the stock classifier's reply."""
    values = list(scores.values())
    if len(values) > 1 and _are_reals(*values) and min(values) >= 0 and sum(values) <= 1.001:
        return max(scores, key=scores.__getitem__)
    return None


def _gap(old: float, new: float) -> float:
    if math.isfinite(old) and math.isfinite(new):
        return abs(old - new)
    return 0.0 if repr(old) == repr(new) else math.inf


def _size(value: float) -> float:
    return abs(value) if math.isfinite(value) else 0.0


def _is_near(old: list[float], new: list[float], tolerance: float) -> bool:
    """A vector is judged by its own length, since an embedding's numbers are all small."""
    return math.hypot(*map(_gap, old, new)) <= tolerance * math.hypot(*map(_size, old))


def _brief(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:117]}..."
