"""Keeping a model's part of the store within its disk budget."""

from __future__ import annotations

import contextlib
import shutil
import time

from servetune.errors import Damaged, Unfamiliar
from servetune.settings import Settings
from servetune.store.blobs import usage
from servetune.store.documents import Register
from servetune.store.manifests import Current
from servetune.store.records import Ledger, Stamp
from servetune.store.store import ModelStore
from servetune.store.target import TargetStore

_DEAD_WORKERS = 4  # kept for each signature's shape counts
_UNREFERENCED = 60  # seconds for which a file may wait to be named in a document


def take_turn(model: ModelStore, every: float) -> bool:
    """True for one worker of the fleet in each period: collecting reads what all have written."""
    now = time.time()
    stamps = Register(model.store.documents, f"{model.prefix}/collected.json", Stamp)

    def take(last: Stamp | None) -> Stamp:
        return last if last and abs(now - last.time) < every else Stamp(time=now)

    with contextlib.suppress(Damaged):
        if take(last := stamps.read()) is last:
            return False
    return stamps.update(take, repair=True).time == now


def collect(model: ModelStore, settings: Settings) -> None:
    """Delete what has expired, then the least useful until the budget is met.

    What a living worker serves, or would serve after an unpin, is never deleted.
    """
    blobs = model.store.documents.writable()
    blobs.sweep()
    heartbeats = model.heartbeats()
    living = [heartbeat for heartbeat in heartbeats if heartbeat.alive()]
    latest = {heartbeat.version: heartbeat.id for heartbeat in heartbeats}
    for heartbeat in heartbeats:
        if heartbeat not in living and heartbeat.id not in list(latest.values())[-8:]:
            model.forget(heartbeat)
    _expire_traffic(model, {w.id for w in living}, time.time() - settings.max_sample_age)

    idle = [name for name in model.targets() if _is_idle(model.target(name))]
    for name in idle:
        shutil.rmtree(model.work_folder(name), ignore_errors=True)
        _drop_unreferenced(model.target(name))

    def excess() -> int:
        return usage(blobs, model.prefix)[0] - settings.disk_budget

    if excess() <= 0:
        return
    unserved = set(idle) - {worker.target for worker in living}
    for name in sorted(unserved, key=lambda name: usage(blobs, model.target(name).prefix)[1]):
        if excess() > 0:
            blobs.clear(model.target(name).prefix)
            model.log_file(name).unlink(missing_ok=True)
    for name in set(idle) - unserved:
        target = model.target(name)
        while excess() > 0 and _forget_oldest(target):
            _drop_unreferenced(target, after=0)
    _thin_samples(model, excess(), settings.min_samples)


def _is_idle(target: TargetStore) -> bool:
    """Of a target that another release has written to, neither builder nor files are known."""
    try:
        target.check()
    except Unfamiliar:
        return False
    return target.builder() is None


def _expire_traffic(model: ModelStore, living: set[str], oldest: float) -> None:
    for signature in model.signatures():
        traffic = model.traffic(signature)
        entries = traffic.entries()
        traffic.delete(entry for entry in entries if entry.time < oldest)
        counts = traffic.counts()
        dead = sorted(counts.keys() - living, key=lambda worker: -counts[worker].updated)
        for rank, worker in enumerate(dead):
            if rank >= _DEAD_WORKERS or counts[worker].updated < oldest:
                traffic.delete_counts(worker)
        blobs = model.store.documents.blobs
        if not entries and not counts and usage(blobs, traffic.prefix)[1] < oldest:
            blobs.clear(traffic.prefix)


def _drop_unreferenced(target: TargetStore, after: float = _UNREFERENCED) -> None:
    try:
        wanted = target.wanted_artifacts()
    except Damaged:
        return
    for artifact in set(target.artifacts()) - wanted:
        written = usage(target.documents.blobs, f"{target.prefix}/files/{artifact}")[1]
        if written <= time.time() - after and target.builder() is None:
            target.delete_artifact(artifact)


def _forget_oldest(target: TargetStore) -> bool:
    """Let go of the oldest spare engine, or else of the exports. False if there is neither."""

    def without_oldest(current: Current) -> Current:
        spare = [e.id for e in current.engines if e.id not in (current.published, current.pin)]
        return current.but(engines=tuple(e for e in current.engines if e.id not in spare[-1:]))

    def without_exports(ledger: Ledger) -> Ledger:
        return ledger.but(attempts={k: a.but(export=None) for k, a in ledger.attempts.items()})

    if (current := target.current()) and without_oldest(current) != current:
        target.change(without_oldest)
    elif any(attempt.export for attempt in target.ledger().attempts.values()):
        target.record(without_exports)
    else:
        return False
    return True


def _thin_samples(model: ModelStore, excess: int, floor: int) -> None:
    for signature in model.signatures():
        traffic = model.traffic(signature)
        entries = sorted(traffic.entries(), key=lambda entry: entry.priority)
        rows = sum(entry.new_rows for entry in entries)
        for entry in entries:
            if excess <= 0 or rows - entry.new_rows < floor:
                break
            traffic.delete([entry])
            excess, rows = excess - entry.size, rows - entry.new_rows
