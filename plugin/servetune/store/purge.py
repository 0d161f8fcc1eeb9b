"""Removing what requests have left in a model's part of the store, and on each machine."""

from __future__ import annotations

import contextlib
import math
import shutil
import time
from collections.abc import Callable

from servetune.errors import StoreError, Unfamiliar
from servetune.machine import Process
from servetune.store.manifests import Ban, Current
from servetune.store.records import Build, Event, Ledger, Stamp
from servetune.store.store import ModelStore
from servetune.store.target import TargetStore

_STAMP = "purged.json"
_PURGED = "The reason was purged with the samples."
_SUCCESSES = ("published", "kept")


class Purge:
    """Erases twice: workers and builders may write until they have seen the order."""

    def __init__(self, model: ModelStore, all_engines: bool) -> None:
        self._model, self._all_engines, self._time = model, all_engines, time.time()
        self._unfamiliar: Unfamiliar | None = None
        self.samples = 0
        self.engines: set[str] = set()
        """Those that were deleted."""

    def begin(self) -> None:
        """Erase, and order the workers to."""
        model = self._model
        model.store.documents.write(f"{model.prefix}/{_STAMP}", Stamp(time=self._time))
        self._erase(math.inf)  # whatever the workers' clocks say
        # Workers may have counted further than a `current` that was lost.
        followed = max((worker.purges for worker in model.heartbeats()), default=0)

        def order(target: TargetStore) -> None:
            target.change(lambda now: now.but(purges=max(now.purges, followed) + 1))
            target.note("The samples were purged.")

        self._each(order)

    def dismiss_builders(self) -> None:
        self._each(TargetStore.dismiss_builder)

    def builder(self) -> Process | None:
        """One that is dismissed, but still there."""
        for target in self._targets():
            with contextlib.suppress(Unfamiliar):
                if (lease := target.builder()) and target.is_dismissed(lease):
                    return lease.process
        return None

    def finish(self) -> None:
        """Raises StoreError, having done all the rest, if something may remain."""
        self._erase(self._time)
        self._each(TargetStore.unmark_worded)
        self._model.store.documents.writable().shred(self._model.prefix)
        if self._unfamiliar:
            raise Unfamiliar(f"The samples are deleted, but more may remain. {self._unfamiliar}")

    def _targets(self) -> list[TargetStore]:
        running = {worker.target for worker in self._model.heartbeats() if worker.alive()}
        names = {*self._model.targets(), *filter(None, running)}
        return [self._model.target(name) for name in sorted(names)]

    def _each(self, step: Callable[[TargetStore], None]) -> None:
        for target in self._targets():
            try:
                target.check()
                step(target)
            except Unfamiliar as error:
                self._unfamiliar = error

    def _erase(self, until: float) -> None:
        model = self._model
        self.samples += sum(model.traffic(key).erase(until) for key in model.signatures())
        for worker in model.heartbeats():
            blank = worker.but(why="", problem=None, shadow_figures={})
            if blank != worker and not worker.alive():
                model.beat(blank)
        try:
            self._each(self._erase_target)
        finally:
            erase_local(model)

    def _erase_target(self, target: TargetStore) -> None:
        target.dismiss_builder()
        target.forget_stage()
        engines = (target.current() or Current()).engines
        doomed = target.worded()
        if self._all_engines:
            doomed |= {route.signature.id for engine in engines for route in engine.routes}
        current = target.change(lambda current: _without_routes(current, doomed))
        self.engines |= {engine.id for engine in engines if not current.engine(engine.id)}
        target.record(lambda ledger: _without_requests(ledger, current, doomed))
        for artifact in set(target.artifacts()) - target.wanted_artifacts():
            target.delete_artifact(artifact)
        target.documents.writable().clear(f"{target.prefix}/scales")


def _without_routes(current: Current, signatures: set[str]) -> Current:
    """The engines that serve these are gone. The other routes of the published one serve on."""
    published, now = current.engine(current.published), time.time()
    for route in published.routes if published else ():
        if route.signature.id in signatures and current.published:
            ban = Ban(engine=current.published, kind="withdrawn", reason="", time=now)
            current = current.banning(ban.but(faulty={route.signature.id: route.id}))
    gone = [e.id for e in current.engines if any(map(e.route, signatures))]
    for engine in gone:
        if not current.banned(engine):
            current = current.banning(Ban(engine=engine, kind="withdrawn", reason="", time=now))
    bans = (b.but(reason="it was purged.") if b.engine in gone else b for b in current.bans)
    kept = (engine for engine in current.engines if engine.id not in gone)
    return current.but(engines=tuple(kept), bans=tuple(bans))


def _without_requests(ledger: Ledger, current: Current, worded: set[str]) -> Ledger:
    """No text of a failure stays, and a signature that has no engine starts afresh."""

    def history(build: Build) -> Build:
        candidates = tuple(
            candidate.but(reason=_PURGED) if candidate.verdict == "failed" else candidate
            for candidate in build.candidates
            if candidate.signature not in worded
        )
        reason = build.reason if build.outcome in _SUCCESSES else _PURGED
        return build.but(candidates=candidates, reason=reason)

    def headline(event: Event) -> Event:
        head, colon, _ = event.what.partition(": ")
        cut = colon and (worded or head == "Build finished")
        return event.but(what=f"{head}.") if cut else event

    if ledger.running:
        ledger = ledger.finishing(ledger.running.but(outcome="skipped", finished=time.time()))
    attempts = {
        signature: attempt.but(
            outcome=attempt.outcome if attempt.outcome in _SUCCESSES else "kept",
            reason="The samples of its build were purged.",
            refusal=None,
            final=False,
            pending=(),
        )
        for signature, attempt in ledger.attempts.items()
        if any(engine.route(signature) for engine in current.engines)
    }
    return ledger.but(
        runs=ledger.runs + 1,  # which, with the job, voids every order that is on its way
        job="",
        builds=tuple(map(history, ledger.builds)),
        attempts=attempts,
        shelved={},
        events=tuple(map(headline, ledger.events)),
    )


def erase_local(model: ModelStore) -> None:
    """Delete this machine's builder logs, work folders, and copies of what the store has lost."""
    model.store.documents.changed()
    stamp = _stamp(model)
    for log in model.local("logs").glob("*"):
        log.unlink(missing_ok=True)
    shutil.rmtree(model.local("work"), ignore_errors=True)
    wanted: set[str] = set()
    for name in model.targets():
        with contextlib.suppress(StoreError):
            wanted |= model.target(name).wanted_artifacts()
    for copy in model.local("cache").glob("*"):
        if copy.name not in wanted:
            shutil.rmtree(copy, ignore_errors=True)
    (model.store.scratch("purged") / model.folder).write_bytes(stamp)


def catch_up(model: ModelStore) -> None:
    """Erase on a machine that was not running the model when it was last purged."""
    done = model.local("purged")
    if _stamp(model) not in (b"", done.exists() and done.read_bytes()):
        erase_local(model)


def _stamp(model: ModelStore) -> bytes:
    return model.store.documents.blobs.get(f"{model.prefix}/{_STAMP}") or b""
