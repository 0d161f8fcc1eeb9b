"""Driving the demo's server: traffic until tuning settles, then both archives side by side."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from servetune.control.demo.model import AFTER, BEFORE
from servetune.control.status import model_status
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.client import Reply
from servetune.hosts.torchserve.server import TorchServe

# Once every text has been sent, traffic slows to leave the builder the processor.
_PAUSE = 0.1
# How long a model may go on recording with no builder, once it has seen every text.
_PATIENCE = 60
# How long a worker may take to have an undecided candidate judged on the last rows.
_QUIET = 20
# The archives take turns in blocks, so that both meet the same load with their weights in cache.
_BLOCK = 25


def is_settled(status: Mapping[str, Any]) -> bool:
    return status.get("state") in ("tuned", "untuned") and not status.get("builder")


class Run:
    """Sends every request of the demo, and keeps the failures."""

    def __init__(self, server: TorchServe, home: Path, console: Console) -> None:
        self.sent = 0
        self.failures: list[Reply] = []
        self._server = server
        self._home = home
        self._console = console

    def send(self, model: str, text: str) -> Reply:
        reply = self._server.predict(model, text)
        self.sent += 1
        if reply.status != 200:
            self.failures.append(reply)
        if len(self.failures) >= max(20, self.sent / 2):
            raise ServeTuneError(
                f"{len(self.failures)} of {self.sent} requests failed, the last with status "
                f"{reply.status}: {reply.text[:300]} Run again with --keep DIR and read the log."
            )
        return reply

    def status(self) -> dict[str, Any]:
        try:
            return model_status(AFTER, self._home)
        except ServeTuneError:  # The worker has not reported yet.
            return {}

    def tune(self, texts: Sequence[str], timeout: float) -> dict[str, Any]:
        """Send traffic until the outcome is known, or time is up. Returns the last status."""
        start = active = time.monotonic()
        recent: deque[float] = deque(maxlen=50)
        status: dict[str, Any] = {}
        checked, shown = 0.0, ""
        with self._console.status("") as line:
            for count, text in enumerate(itertools.cycle(texts), 1):
                recent.append(self.send(AFTER, text).seconds)
                if count >= len(texts):
                    time.sleep(_PAUSE)
                now = time.monotonic()
                if now - checked < 1:
                    continue
                checked, status = now, self.status()
                if count < len(texts) or status.get("builder"):
                    active = now

                median = f"median {1000 * statistics.median(recent):.1f} ms"
                counts = f"{count:,} requests, {len(self.failures)} failed, {median}"
                line.update(Text(f"{counts}. {status.get('why', '')}"))
                if (stage := _stage(status)) != shown:
                    shown = stage
                    self._console.print(f"{now - start:5.0f} s  {median:>17}  {stage}")
                # Later texts may decide a candidate: all are sent, and a builder gets time.
                if is_settled(status) and now - active > (_QUIET if _undecided(status) else 0):
                    break
                if now - start > timeout or now - active > _PATIENCE:
                    break
        return status

    def side_by_side(self, texts: Sequence[str]) -> tuple[list[Reply], list[Reply]]:
        replies: dict[str, list[Reply]] = {BEFORE: [], AFTER: []}
        with self._console.status("") as line:
            for model, text in itertools.product(replies, texts[:_BLOCK]):
                self.send(model, text)  # Warms both workers.
            for start in range(0, len(texts), _BLOCK):
                line.update(f"{start:,} of {len(texts):,} texts")
                for model, kept in replies.items():
                    kept.extend(self.send(model, text) for text in texts[start : start + _BLOCK])
        return replies[BEFORE], replies[AFTER]


def _undecided(status: Mapping[str, Any]) -> bool:
    candidates = (each for build in status["builds"][-1:] for each in build["candidates"])
    return any(candidate["verdict"] == "undecided" for candidate in candidates)


def _stage(status: Mapping[str, Any]) -> str:
    engine, builder = status.get("engine"), status.get("builder")
    serving = f"{engine['label'] if engine else 'original'} serves"
    doing = f"builder: {builder.get('stage') or 'starting'}" if builder else status.get("state")
    return f"{serving}; {doing or 'recording'}"
