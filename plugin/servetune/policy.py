"""When to build: a pure function from a snapshot of the store to one action."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from servetune.accuracy.verdict import DECISIVE_ROWS
from servetune.data import Data
from servetune.host import usable_cores
from servetune.settings import Settings
from servetune.store.manifests import ORIGINAL, Artifact, Current
from servetune.store.records import Attempt, Ledger
from servetune.traffic.reservoir import Entry
from servetune.traffic.rows import HELD_OUT_SHARE

FRESH_ROWS = "fresh rows"
BUILDER_NICENESS = 10
"""A tenth of a contested core. At the very lowest priority a busy server is never tuned."""
MOST_FAILURES = 3
"""Builds in a row that may fail of themselves before only an operator can order another."""

_FIRST_RETRY = 5.0
_LONGEST_WAIT = 86400.0
_QUIET = 10.0  # seconds without a new row, after which more are not worth waiting for
_FEWEST_FRESH = 32


class Drift(NamedTuple):
    cause: str
    since: float


class Traffic(NamedTuple):
    """What has been recorded for one signature."""

    signature: str
    entries: Sequence[Entry]
    drift: Drift | None = None

    def rows(self, since: float = 0.0) -> int:
        return sum(entry.new_rows for entry in self.entries if entry.time >= since)


class Snapshot(NamedTuple):
    now: float
    traffic: Sequence[Traffic]
    """The busiest signature first."""
    current: Current
    ledger: Ledger


class Task(Data):
    """One signature's part of an order."""

    signature: str
    since: float = 0.0
    """Samples from this time on are preferred."""
    only_since: bool = False


class Order(Data):
    """What a builder is to do."""

    trigger: str
    tasks: tuple[Task, ...]
    basis: int
    """The ledger's `runs` when the order was made."""
    rebuilds: int | None = None
    """Set if an operator asked: the number of that request."""


class Wait(NamedTuple):
    why: str


def decide(snapshot: Snapshot, settings: Settings) -> Order | Wait:
    """What to do now, given that no builder is at work."""
    current, ledger = snapshot.current, snapshot.ledger
    if current.rebuilds > ledger.rebuilds:
        enough = [t for t in snapshot.traffic if t.rows() >= settings.min_samples]
        chosen = enough or [traffic for traffic in snapshot.traffic if traffic.entries][:1]
        if chosen:
            return Order(
                trigger="operator",
                tasks=tuple(Task(signature=traffic.signature) for traffic in chosen),
                basis=ledger.runs,
                rebuilds=current.rebuilds,
            )
    if current.pin:
        pinned = "the original" if current.pin == ORIGINAL else f"engine {current.pin}"
        return Wait(f"Pinned to {pinned}: nothing is built until it is unpinned.")

    steps = [_step(traffic, snapshot, settings) for traffic in snapshot.traffic]
    due = [step for step in steps if not isinstance(step, Wait)]
    if due:
        trigger = due[0][0]
        tasks = tuple(t for cause, t in due if (cause == FRESH_ROWS) == (trigger == FRESH_ROWS))
        return Order(trigger=trigger, tasks=tasks, basis=ledger.runs)
    waits = [step for step in steps if isinstance(step, Wait)]
    return waits[0] if waits else _recording(0, settings)


def _recording(rows: int, settings: Settings) -> Wait:
    return Wait(f"Recording traffic: {rows} of {settings.min_samples} distinct rows so far.")


def _step(traffic: Traffic, snapshot: Snapshot, settings: Settings) -> tuple[str, Task] | Wait:
    task = Task(signature=traffic.signature)
    attempt = snapshot.ledger.attempts.get(traffic.signature)
    if attempt and attempt.final:
        return Wait(f"Not tuned: {attempt.reason}")
    published = snapshot.current.engine(snapshot.current.published)
    served = bool(published and published.route(traffic.signature))

    def when(trigger: str, task: Task, pause: float, about: str) -> tuple[str, Task] | Wait:
        rows = traffic.rows(task.since)
        if not _enough(rows, traffic, task.since, settings):
            return Wait(f"{about} Recording: {rows} of {settings.min_samples} rows so far.")
        left = (attempt.time if attempt else 0) + min(pause, _LONGEST_WAIT) - snapshot.now
        return Wait(f"{about} The next build is in {_span(left)}.") if left > 0 else (trigger, task)

    if attempt is None and not served:
        enough = _enough(traffic.rows(), traffic, 0.0, settings)
        return ("enough samples", task) if enough else _recording(traffic.rows(), settings)
    attempt = attempt or Attempt(outcome="kept")
    backed_off = settings.cooldown * 2 ** min(attempt.setbacks, 20)

    ban = snapshot.current.bans[-1] if snapshot.current.bans else None
    was_served = attempt.outcome in ("published", "kept")
    if ban and not served and (was_served or ban.time > attempt.time):
        about = f"Engine {ban.engine} is out of service: {ban.reason}"
        if ban.kind == "rollback":
            return Wait(about)
        if ban.kind == "damaged":
            return when("engine damaged", task, _retry_after(attempt), about)
        fresh = task.but(since=ban.time, only_since=True)
        return when("engine withdrawn", fresh, backed_off, about)
    if attempt.outcome in ("failed", "skipped"):
        return when("retry", task, _retry_after(attempt), attempt.reason)
    if traffic.drift and traffic.drift.since >= attempt.time:
        cause, since = traffic.drift
        return when(cause, task.but(since=since), backed_off, f"Drift: {cause}.")
    if attempt.pending and _worth_judging(traffic, attempt, snapshot.now):
        return FRESH_ROWS, task
    if was_served and not served:
        return when("engine lost", task, _FIRST_RETRY, "The published engine is lost.")
    return Wait(attempt.reason if served or attempt.pending else f"Not tuned: {attempt.reason}")


def _enough(rows: int, traffic: Traffic, since: float, settings: Settings) -> bool:
    """Also true when large samples fill their allowance before there are `min_samples`."""
    sizes = [entry.size for entry in traffic.entries if entry.time >= since]
    return rows >= settings.min_samples or sum(sizes) > 0.8 * settings.max_sample_bytes


def _retry_after(attempt: Attempt) -> float:
    return float(_FIRST_RETRY * 2 ** min(max(attempt.setbacks - 1, 0), 20))


def _worth_judging(traffic: Traffic, attempt: Attempt, now: float) -> bool:
    fresh = traffic.rows(attempt.judged) * HELD_OUT_SHARE
    judged = max(pending.evidence.rows for pending in attempt.pending)
    quiet = now - max((entry.time for entry in traffic.entries), default=now) > _QUIET
    wanted = min(judged / (8 if quiet else 2), 1.05 * (DECISIVE_ROWS - judged))
    return fresh >= max(_FEWEST_FRESH, wanted)


def _span(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.0f} seconds"


class Job(Data):
    """All that a builder is told: the order, and where and how the worker runs the model."""

    id: str
    order: Order
    home: str
    model: str
    target: str
    fingerprint: str
    hardware: str
    weights: str
    weight_bytes: int
    device: str
    settings: Settings
    threads: int
    busiest: tuple[str, ...]
    """Signatures, by their number of calls."""
    inner: tuple[str, ...] = ()
    """The modules that are a part of a larger one, which works on with their outputs."""
    model_dir: str
    gpu_id: int | None
    batch_size: int | None
    python_path: tuple[str, ...]
    parent: int
    archive: Artifact | None = None
    """Set if the builder is on another node, where it stands in for `model_dir`."""

    @property
    def build_threads(self) -> int:
        return self.settings.build_threads or max(1, min(4, usable_cores() // 2))

    def environment(self) -> dict[str, str]:
        """This process's, with the builder's threads and a way to this very package."""
        pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        paths = [
            *os.environ.get("PYTHONPATH", "").split(os.pathsep),
            str(Path(__file__).parents[1]),
        ]
        search = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        return os.environ | dict.fromkeys(pools, str(self.build_threads)) | search
