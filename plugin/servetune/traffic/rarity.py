"""How much more weight a call deserves for being of a rare kind."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

_MEMORY = 2**20  # sightings, after which all counts are halved
_MOST_KINDS = 8192


class Rarity:
    """Counts the kinds of one family, such as the classes of an output.

    A kind is made to weigh at least `floor` times what the average one does, so all the added
    weight is at most `floor` of the traffic. Threads may lose a count to each other.
    """

    def __init__(self, floor: float) -> None:
        self._floor = floor
        self._counts: dict[Hashable, int] = {}
        self._total = 0

    def weigh(self, kinds: Iterable[Hashable]) -> float:
        """Count a call's kinds, and return the weight of its rarest: 1 or more."""
        counts, total = self._counts, self._total
        fewest = _MEMORY
        for kind in kinds:
            count = counts[kind] = counts.get(kind, 0) + 1
            total += 1
            if count < fewest:
                fewest = count
        self._total = total
        if total > _MEMORY or len(counts) > _MOST_KINDS:
            self._counts = {kind: n // 2 for kind, n in list(counts.items()) if n > 1}
            self._total = sum(self._counts.values())
        return max(1.0, self._floor * total / (fewest * (len(counts) or 1)))
