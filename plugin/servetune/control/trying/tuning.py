"""Replaying requests to a wrapped copy, and seeing its one build through."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from servetune.control import operations
from servetune.control.trying.bench import WRAPPED, Bench
from servetune.control.trying.bodies import Body
from servetune.control.trying.progress import Progress
from servetune.errors import Conflict, ServeTuneError
from servetune.hosts.torchserve.client import Reply
from servetune.store.manifests import ORIGINAL

_FIRST = 30  # requests by which a handler has loaded and called all its modules
_SETTLING = 1.5  # seconds in which a worker has stored and reported what it has seen
_LEAST_GAP = 0.005  # between requests: a worker drops calls that come faster than it stores them
_STARTING = 120
_POLL = 0.5


class Tuning:
    """The original is pinned while requests are sent, so one build has them all and every core."""

    def __init__(self, bench: Bench, progress: Progress) -> None:
        self._bench, self._progress = bench, progress
        self._failed: dict[Body, Reply] = {}

    def record(
        self, bodies: Sequence[Body], most_rows: int, largest_batch: int
    ) -> list[tuple[Body, Reply]]:
        """With batching, in waves of every size up to the largest. Returns those that failed."""
        first = self._pin()
        self._send(bodies[:_FIRST], 1)
        time.sleep(_SETTLING)
        # Modules that were found only now have missed those.
        again = bodies[:_FIRST] if self._pin() != first else ()
        waiting = iter([*again, *bodies[_FIRST:]])
        sent, looked = _FIRST - len(again), time.monotonic()
        for size in itertools.cycle(_waves(largest_batch)):
            if not (wave := list(itertools.islice(waiting, size))):
                break
            self._send(wave, size)
            self._progress.count(sent := sent + len(wave), len(bodies))
            if time.monotonic() - looked > 1:
                looked, status = time.monotonic(), self._bench.status(WRAPPED)
                if status.get("rows", 0) >= most_rows or status.get("refusals"):
                    break
        time.sleep(_SETTLING)
        return list(self._failed.items())

    def build(self, timeout: float) -> dict[str, Any]:
        """The status once the build has ended, or the time is up."""
        before = self._bench.status(WRAPPED)
        if not before:
            raise ServeTuneError("The worker wrote no status. Run with --keep DIR for its logs.")
        if before["refusals"] or not before["rows"]:
            with suppress(Conflict):
                operations.unpin(WRAPPED, self._bench.home)
            time.sleep(_SETTLING)
            return self._bench.status(WRAPPED)
        asked = time.time()
        operations.rebuild(WRAPPED, self._bench.home)

        def has_ended(status: Mapping[str, Any]) -> bool:
            if builder := status["builder"]:
                self._progress.detail(builder["stage"])
                return False
            ours = (b for b in status["builds"] if b["trigger"] == "operator")
            return any(build["started"] >= asked for build in ours)

        ended = self._until(has_ended, timeout)
        operations.unpin(WRAPPED, self._bench.home)
        time.sleep(_SETTLING)
        status = self._bench.status(WRAPPED)
        if not ended and not status["engine"]:
            raise ServeTuneError(f"No engine was ready in {timeout:g} seconds. Raise --timeout.")
        return status

    def _pin(self) -> str | None:
        """Returns the worker's id, which is new once it has found other modules."""
        status = self._until(lambda now: now.get("hardware") or now.get("refusals"), _STARTING)
        with suppress(Conflict):  # It has no module to tune.
            operations.pin(WRAPPED, ORIGINAL, self._bench.home)
        return next((worker["id"] for worker in status["workers"]), None) if status else None

    def _send(self, bodies: Sequence[Body], clients: int) -> None:
        replies, seconds = self._bench.together(WRAPPED, bodies, clients)
        self._failed.update((b, reply) for b, reply in zip(bodies, replies) if reply.status != 200)
        time.sleep(max(0.0, _LEAST_GAP - seconds))

    def _until(
        self, holds: Callable[[dict[str, Any]], object], seconds: float
    ) -> dict[str, Any] | None:
        deadline = time.monotonic() + seconds
        while not holds(status := self._bench.status(WRAPPED)):
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL)
        return status


def _waves(largest: int) -> list[int]:
    """As many requests come alone as in the largest batches."""
    sizes = sorted({min(2**power, largest) for power in range(largest.bit_length() + 1)})
    return [size for size in sizes for _ in range(max(1, largest // size))]
