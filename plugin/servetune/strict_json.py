"""JSON that people have written."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

_DEEPEST = 100


def read_json(text: str | bytes, *, repeats: bool = True) -> Any:
    """Raises ValueError, also for nesting that would overflow the stack of whatever reads on.

    Without `repeats`, so does a key that is given twice.
    """
    too_deep = ValueError(f"it is nested more than {_DEEPEST} levels deep")
    try:
        data = json.loads(text, object_pairs_hook=None if repeats else _once_each)
    except RecursionError:
        raise too_deep from None
    level = [data]
    for _ in range(_DEEPEST + 1):
        parents = [item for item in level if isinstance(item, (dict, list))]
        level = [item for p in parents for item in (p.values() if isinstance(p, dict) else p)]
    if level:
        raise too_deep
    return data


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)
