"""Which close calls go to the original: the closest, within a share of all calls."""

from __future__ import annotations

import numpy as np

_WINDOW = 2048  # calls, among which one must be of the closest, and whose share can be saved up
_AIM = 0.9  # of the budget, so that some is left when several come together
_ADVANCE = 100  # calls whose share may be spent before they have come


class CloseCalls:
    def __init__(self, share: float) -> None:
        self._share = share
        self._recent = np.full(_WINDOW, np.inf)
        self._seen = 0
        self._credit, self._credited = share * _ADVANCE, _ADVANCE

    def takes(self, clearance: float, calls: int) -> bool:
        """Told of every answer of the engine. `calls` counts those of the original too."""
        self._recent[self._seen % _WINDOW] = clearance
        self._seen += 1
        if clearance >= 1:
            return False
        if calls > self._credited:
            earned = (calls - self._credited) * self._share
            self._credit, self._credited = self._credit + earned, calls
            self._credit = min(self._credit, max(1.0, _WINDOW * self._share))
        closer = np.count_nonzero(self._recent < clearance)
        # With much saved up, there is no need to be choosy yet.
        room = _AIM * self._share * min(self._seen, _WINDOW) + self._credit / 4
        if self._credit < 1 or closer > room:
            return False
        self._credit -= 1
        return True
