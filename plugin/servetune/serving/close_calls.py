"""Which close calls go to the original: the closest, within a share of all calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from servetune.model.answers import some_rows
from servetune.model.decisions import Decisions
from servetune.model.structure import Node
from servetune.versions import zip_equal

_WINDOW = 2048  # calls, among which one must be of the closest
_ADVANCE = 100  # calls whose share may be spent before they have come
_SAVED = 400  # calls whose share may be saved up


class CloseCalls:
    def __init__(self, share: float) -> None:
        self._share = share
        self._recent = np.full(_WINDOW, np.inf)
        self._seen = 0
        self._credit, self._credited = share * _ADVANCE, _ADVANCE
        self._most = max(2.0, share * _SAVED)

    def takes(self, clearance: float) -> bool:
        """Told of every answer of the engine."""
        self._recent[self._seen % _WINDOW] = clearance
        seen = self._seen = self._seen + 1
        if clearance >= 1:
            return False
        if seen > self._credited:
            self._credit = min(self._most, self._credit + (seen - self._credited) * self._share)
            self._credited = seen
        # The less is left, the closer a call must be: so some is always there for the closest.
        aim = self._share * (0.4 + 0.6 * self._credit / self._most)
        closer = np.count_nonzero(self._recent < clearance)
        if self._credit < 1 or closer > aim * max(_ADVANCE, min(seen, _WINDOW)):
            return False
        self._credit -= 1
        return True


def with_close_rows(
    replay: Callable[[Sequence[Tensor]], tuple[Node, list[Tensor]]],
    decisions: Decisions,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    fetched: Sequence[Tensor | None],
) -> list[Tensor]:
    """An engine's outputs with the original's close rows. None, if it must answer all rows.

    It must also if those are far from the engine's: the other rows of this batch may matter.
    """
    rows = decisions.close_rows(fetched)
    if not 0 < len(rows) < max(len(tensor) for tensor in inputs if tensor.ndim):
        return []
    few = some_rows(inputs, rows)
    with torch.no_grad():
        _, theirs = replay(few)
        if not decisions.explains(decisions.changes(few, theirs, some_rows(outputs, rows))):
            return []
    index = torch.tensor(rows, device=outputs[0].device)
    pairs = zip_equal(outputs, theirs)
    return [own.index_copy(0, index, new) if own.ndim else own for own, new in pairs]
