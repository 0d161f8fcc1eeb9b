"""When to build: a pure function from a snapshot of the store to one action."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from servetune.accuracy.verdict import DECISIVE_ROWS, RULES
from servetune.backends import DEVICES, usable
from servetune.backends.interface import Backend
from servetune.data import Data
from servetune.hosting import Loader
from servetune.machine import usable_cores
from servetune.settings import Settings
from servetune.store.manifests import ORIGINAL, Artifact, Current
from servetune.store.records import Attempt, Ledger
from servetune.traffic.reservoir import Entry
from servetune.traffic.rows import HELD_OUT_SHARE

FRESH_ROWS = "fresh rows"
NEW_RULES = "the gate has new rules"
MOST_FAILURES = 3
"""Builds in a row that may fail of themselves before only an operator can order another."""

_FROZEN = "It is frozen: nothing is recorded or built."
_FIRST_RETRY = 5.0
_LONGEST_WAIT = 86400.0
_QUIET = 10.0  # seconds without a new row, after which more are not worth waiting for
_FEWEST_FRESH = 32
_FRESH_RARE = 8
_FEWEST_ROWS = 8  # to build from, when no more will come


class Drift(NamedTuple):
    cause: str
    since: float


class Traffic(NamedTuple):
    """What has been recorded for one signature."""

    signature: str
    entries: Sequence[Entry]
    drift: Drift | None = None
    repeats: int = 0
    """Calls since the last one that had a new row."""

    def rows(self, since: float = 0.0) -> int:
        return sum(entry.new_rows for entry in self.entries if entry.time >= since)


class Snapshot(NamedTuple):
    now: float
    traffic: Sequence[Traffic]
    """The busiest signature first."""
    current: Current
    ledger: Ledger
    hardware: str = ""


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
    current, ledger = snapshot.current, snapshot.ledger.seen_by(snapshot.hardware, snapshot.current)
    snapshot = snapshot._replace(ledger=ledger)
    if settings.mode == "frozen":
        if current.pin == ORIGINAL or current.seen_by(snapshot.hardware).serving():
            return Wait(f"{'Pinned to the original. ' * (current.pin == ORIGINAL)}{_FROZEN}")
        bans = [f"Engine {b.engine} is out of service: {b.reason}" for b in current.bans[-1:]]
        return Wait(" ".join([*bans, _FROZEN, "For an engine, bake one in or set mode: auto."]))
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
        apart = {FRESH_ROWS, NEW_RULES}  # these build nothing, so they go with no other cause
        tasks = tuple(t for cause, t in due if cause == trigger or not {cause, trigger} & apart)
        return Order(trigger=trigger, tasks=tasks, basis=ledger.runs)
    return next((step for step in steps if isinstance(step, Wait)), _recording(0, settings))


def _recording(rows: int, settings: Settings) -> Wait:
    return Wait(f"Recording traffic: {rows} of {settings.min_samples} distinct rows so far.")


def _step(traffic: Traffic, snapshot: Snapshot, settings: Settings) -> tuple[str, Task] | Wait:
    task = Task(signature=traffic.signature)
    attempt = snapshot.ledger.attempts.get(traffic.signature)
    if attempt and attempt.final:
        return Wait(f"Not tuned: {attempt.reason}")
    current = snapshot.current
    served = current.seen_by(snapshot.hardware).route(traffic.signature)

    def when(trigger: str, task: Task, pause: float, about: str) -> tuple[str, Task] | Wait:
        if lacking := _lacking(traffic, task.since, snapshot.now, settings):
            return Wait(f"{about} {lacking.why}".strip())
        left = (attempt.time if attempt else 0) + pause - snapshot.now
        return Wait(f"{about} The next build is in {_span(left)}.") if left > 0 else (trigger, task)

    ban = next((b for b in reversed(current.bans) if b.concerns(traffic.signature)), None)
    rolled_back = ban and task.signature in dict(ban.recipes) and not current.route(task.signature)
    if attempt is None and not served and not rolled_back:
        return when("enough samples", task, 0, "")
    attempt = attempt or Attempt(outcome="kept")
    backed_off = back_off(settings.cooldown, attempt.setbacks + 1)
    retry = back_off(_FIRST_RETRY, attempt.setbacks)

    was_served = attempt.outcome in ("published", "kept")
    if ban and not served and (was_served or ban.time > attempt.time):
        about = f"Engine {ban.engine} is out of service: {ban.reason}"
        if ban.kind == "rollback":
            return Wait(about)
        if ban.kind == "damaged":
            return when("engine damaged", task, retry, about)
        fresh = task.but(since=ban.time, only_since=True)
        return when("engine withdrawn", fresh, backed_off, about)
    if attempt.outcome in ("failed", "skipped"):
        return when("retry", task, retry, attempt.reason)
    routes = [pending.route for pending in attempt.pending] + ([served] if served else [])
    if any(route.gated < RULES for route in routes):
        if traffic.rows() >= 2 * (attempt.scarce or 0):
            return when(NEW_RULES, task, 0, "It will be gated again, under this release's rules.")
    elif attempt.scarce and traffic.rows() >= max(settings.min_samples, 2 * attempt.scarce):
        return "enough samples", task
    if traffic.drift and traffic.drift.since >= attempt.time:
        cause, since = traffic.drift
        return when(cause, task.but(since=since), backed_off, f"Drift: {cause}.")
    if attempt.pending and _worth_judging(traffic, attempt, snapshot.now):
        return FRESH_ROWS, task.but(since=attempt.since, only_since=attempt.only_since)
    if was_served and not served:
        return when("engine lost", task, _FIRST_RETRY, "The published engine is lost.")
    if attempt.pending and _is_repetitive(traffic, settings):
        return Wait(
            f"{'' if served else 'Not tuned: '}{attempt.pending[0].route.label} stays undecided "
            f"while traffic repeats the same {traffic.rows()} rows. To decide on those, widen the "
            "limits in servetune.gate, or add fp32 to servetune.precisions."
        )
    if attempt.pending:
        return Wait(f"{attempt.reason} More rows will decide it.")
    return Wait(attempt.reason if served else f"Not tuned: {attempt.reason}")


def _is_repetitive(traffic: Traffic, settings: Settings) -> bool:
    return traffic.repeats >= max(settings.min_samples, 100)


def _lacking(traffic: Traffic, since: float, now: float, settings: Settings) -> Wait | None:
    """None if there are `min_samples` rows, or as many as there will ever be."""
    entries = [entry for entry in traffic.entries if entry.time >= since]
    rows, wanted = traffic.rows(since), settings.min_samples
    if rows >= wanted:
        return None
    if not entries:
        return _recording(rows, settings)
    sizes, room = [entry.size for entry in entries], settings.max_sample_bytes
    lengths = [entry.rows for entry in entries]
    full = sum(sizes) + max(sizes) > room or sum(sizes) > 0.8 * room
    if full or sum(lengths) + max(lengths) > settings.max_samples:
        return None
    lived = (now - min(entry.time for entry in entries)) / settings.max_sample_age
    if _is_repetitive(traffic, settings):
        cause, remedy = f"traffic repeats the same {rows} rows", "lower servetune.min_samples"
    elif lived > 0.5 and rows < lived * wanted / 0.8:
        cause = f"at this rate samples expire before there are {wanted} rows"
        remedy = "raise servetune.max_sample_age, or lower min_samples"
    else:
        return _recording(rows, settings)
    if rows >= _FEWEST_ROWS:
        return None
    return Wait(f"Not tuned yet: {cause}. To build from {rows}, {remedy}.")


def back_off(first: float, failures: int, longest: float = _LONGEST_WAIT) -> float:
    """The pause after some failures in a row. It doubles with each."""
    return min(first * 2.0 ** min(max(failures - 1, 0), 20), longest)


def _worth_judging(traffic: Traffic, attempt: Attempt, now: float) -> bool:
    """Each judging loads the model, so it waits for enough rows to make a difference."""
    entries = [entry for entry in traffic.entries if entry.time >= attempt.judged]
    fresh = sum(entry.new_rows for entry in entries) * HELD_OUT_SHARE
    judged = max(pending.evidence.rows for pending in attempt.pending)
    quiet = now - max((entry.time for entry in traffic.entries), default=now) > _QUIET
    wanted = min(judged / (8 if quiet else 2), 1.05 * (DECISIVE_ROWS - judged))
    if judged >= DECISIVE_ROWS:  # what is undecided by now is a rare outcome
        rare = sum(entry.boost > 0 and entry.new_rows > 0 for entry in entries)
        wanted = DECISIVE_ROWS / (4 if rare >= _FRESH_RARE else 1)
    held = traffic.rows() * HELD_OUT_SHARE  # large or slow calls never leave many at once
    return fresh >= max(1, min(max(_FEWEST_FRESH, wanted), held / 2))


def _span(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.0f} seconds"


class Job(Data, extra="allow"):
    """All that a builder is told: the order, and where and how the worker runs the model."""

    id: str
    order: Order
    home: str
    model: str
    target: str
    fingerprint: str
    hardware: str
    weights: str
    copied: bool = False
    """Whether `weights` is the digest that a pickled copy has too."""
    weight_bytes: int
    device: str
    settings: Settings
    threads: int
    busiest: tuple[str, ...]
    """Signatures, by their number of calls."""
    inner: tuple[str, ...] = ()
    """The modules that are a part of a larger one, which works on with their outputs."""
    rest: dict[str, float] = {}
    """By module: what the handler spends outside it, in units of the original's time."""
    steps: dict[str, float] = {}
    """By decoding step: how many of them a sequence has."""
    outputs: tuple[str, ...] | None = None
    """The names of the outputs of all the modules, if each has been called."""
    loader: Loader = Loader(function="servetune.hosts.torchserve.user_handler:load")
    """A worker of release 0.1.0 names none, and has the loader's data in extra fields."""
    model_dir: str
    python_path: tuple[str, ...]
    parent: int
    archive: Artifact | None = None
    """`model_dir`, packed. Set if the builder is on another node, whose only GPU is its own."""

    @property
    def backends(self) -> list[str]:
        """The worker's. The builder may have more, whose engines the worker would not load."""
        return [name for name in DEVICES if name in self.hardware.partition(" on ")[0]]

    def shared_backends(self) -> list[Backend]:
        """Those that this process has in the worker's release. Raises Untunable."""
        releases = self.hardware.partition(" on ")[0].split(", ")
        here = usable(self.device.partition(":")[0], self.backends)
        return [backend for backend in here if backend.release() in releases]

    @property
    def build_threads(self) -> int:
        most = 4 if self.device == "cpu" else 8  # beside a GPU, compilers are what takes the time
        return self.settings.build_threads or max(1, min(most, usable_cores() // 2))

    def environment(self) -> dict[str, str]:
        """This process's, with the builder's threads and a way to this very package."""
        pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths.append(str(Path(__file__).parents[1]))
        search = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        return os.environ | dict.fromkeys(pools, str(self.build_threads)) | search
