"""The border at which a fault of tuning becomes a counter and one log line."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator

from servetune.errors import discreet, one_line

log = logging.getLogger("servetune")

_DISTINCT_LINES = 256


class Faults:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.latest: dict[str, str] = {}
        """What is wrong now, by activity. An activity that succeeds again clears its entry."""
        self._logged: set[tuple[str, str]] = set()

    @discreet()
    def note(self, activity: str, error: BaseException) -> None:
        """Count the fault, and log it unless its like has been logged."""
        self.counts[activity] += 1
        self.latest[activity] = one_line(error)
        kind = activity, f"{type(error).__name__}{getattr(error, 'errno', '')}"
        if kind not in self._logged and len(self._logged) < _DISTINCT_LINES:
            self._logged.add(kind)
            log.warning("servetune: %s failed: %s", activity, self.latest[activity])
            log.debug("servetune: traceback", exc_info=error)

    @contextlib.contextmanager
    def border(self, activity: str) -> Iterator[None]:
        try:
            with discreet():
                yield
        except Exception as error:  # noqa: BLE001 - tuning never fails a request
            self.note(activity, error)
        else:
            self.latest.pop(activity, None)
