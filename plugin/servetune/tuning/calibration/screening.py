"""Finding the calls that would ruin a scale: those with NaN, infinity or absurd values."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

_HIDDEN = -1e4  # at or below this, a value of an additive mask hides a position
_MASKING = 0.05  # of the calls: an input that hides positions this often is a mask


class Absurd(NamedTuple):
    """A value is absurd at `times` the size that this `share` of the calls stay below."""

    share: float
    times: float
    anyway: float = math.inf


IN_TRAFFIC = Absurd(0.9, 100)
IN_FILES = Absurd(0.5, 1e4, 1e20)
"""Whoever wrote the files has chosen them, so less is left out."""


class _Peak(NamedTuple):
    whole: float = 0.0
    unhidden: float = 0.0
    hides: bool = False


class Screen:
    """Each call is a map from an input's name or place to its array, and is read once."""

    def __init__(self, calls: Iterable[Mapping[Any, np.ndarray]], absurd: Absurd) -> None:
        peaks = [_peaks(call) for call in calls]
        by_input = defaultdict(list)
        for call in peaks:
            for key, peak in call.items():
                by_input[key].append(peak)
        self.masks = {key for key, found in by_input.items() if _is_mask(found)}
        """The inputs that are added to attention's scores."""
        sizes = [self._sizes(call) for call in peaks]
        finite = [call for call in sizes if all(s < absurd.anyway for s in call.values())]
        self._ceilings: dict[Hashable, float] = {}
        for key in by_input:
            seen = [call[key] for call in finite if key in call] or [0.0]
            usual = np.quantile(seen, absurd.share, method="lower") or min(max(seen), -_HIDDEN)
            self._ceilings[key] = min(absurd.times * float(usual), absurd.anyway)
        self.sound = [index for index, call in enumerate(peaks) if self._is_sound(call)]
        """The positions of the calls that are fit to calibrate with."""

    def admits(self, call: Mapping[Any, np.ndarray]) -> bool:
        return self._is_sound(_peaks(call))

    def _sizes(self, call: Mapping[Hashable, _Peak]) -> dict[Hashable, float]:
        return {key: p.unhidden if key in self.masks else p.whole for key, p in call.items()}

    def _is_sound(self, call: Mapping[Hashable, _Peak]) -> bool:
        return all(size <= self._ceilings[key] for key, size in self._sizes(call).items())


def _is_mask(peaks: list[_Peak]) -> bool:
    hiding = sum(peak.hides for peak in peaks)
    nothing_else = hiding and not any(peak.unhidden for peak in peaks)
    return bool(hiding > max(2, _MASKING * len(peaks)) or nothing_else)


def _peaks(call: Mapping[Hashable, np.ndarray]) -> dict[Hashable, _Peak]:
    return {key: _peak(array) for key, array in call.items()}


def _peak(array: np.ndarray) -> _Peak:
    """The largest magnitudes, which are NaN if any value is, and 0 for integers and text."""
    if array.dtype.kind in "biuOSU" or not array.size:
        return _Peak()
    low, high = float(array.min()), float(array.max())
    if not low <= _HIDDEN:
        return _Peak(max(-low, high), max(-low, high))
    hidden = array <= _HIDDEN
    alike = array.ndim and array[hidden].max() == low and high < -_HIDDEN
    return _Peak(max(-low, high), float(np.abs(np.where(hidden, 0, array)).max()), bool(alike))
