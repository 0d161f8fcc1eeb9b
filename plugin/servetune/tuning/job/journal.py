"""A builder's hold on its target: the lease, the ledger, and the right to publish."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable
from typing import get_args

from servetune.errors import Conflict, Refusal, StoreError
from servetune.machine import Process
from servetune.policy import FRESH_ROWS, MOST_FAILURES, Job
from servetune.store.manifests import Current, Route
from servetune.store.records import Attempt, Build, BuildOutcome, CandidateReport, Lease, Ledger
from servetune.store.target import TargetStore

_RENEW_EVERY = 10.0
_LOOK_EVERY = 1.0
_KILLED = "The builder was killed before it had finished."

log = logging.getLogger("servetune")


class Journal:
    """The ledger always says what would be true if the builder were killed this instant.

    Once a purge has dismissed the builder, whatever would write raises Conflict.
    """

    def __init__(self, job: Job, store: TargetStore) -> None:
        """Raises Conflict if another builder is at work, or has been since the order was made."""
        self.job, self.store = job, store
        self.judging = job.order.trigger == FRESH_ROWS
        self.on_dismissal: Callable[[], None] = lambda: None
        """Should end the process, and so the samples in its memory. Any thread may call it."""
        self._dismissed = False
        self._lock = threading.RLock()
        self._lease = new_lease(job)
        self._build = Build(trigger=job.order.trigger, started=time.time(), reason=_KILLED)
        self._ended: dict[str, Attempt] = {}
        store.hold(self._lease, inherit=True)
        ledger = store.ledger()
        if ledger.runs != job.order.basis and ledger.job != job.id:
            self._renew(released=True)
            raise Conflict("Another builder has been at work since this one was ordered.")
        token = self._lease.token
        self._current = store.change(lambda current: current.but(builder=token))
        attempts = ledger.seen_by(job.hardware, self._current).attempts
        self.earlier = {t.signature: attempts.get(t.signature, Attempt()) for t in job.order.tasks}
        self.is_last_try = any(a.setbacks + 1 >= MOST_FAILURES for a in self.earlier.values())
        store.record(self._begin)
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def _begin(self, ledger: Ledger) -> Ledger:
        ledger = ledger.seen_by(self.job.hardware, self._current)
        if self.job.order.rebuilds:  # an operator overrules the refusals under every release
            ledger = ledger.but(shelved={})
        if ledger.running:
            ledger = ledger.finishing(ledger.running)
        ledger = ledger.but(runs=ledger.runs + 1, job=self.job.id)
        if self.judging:
            return ledger
        killed = {k: _set_back(a, "failed", _KILLED, False, None) for k, a in self.earlier.items()}
        return ledger.but(
            running=self._build,
            attempts=ledger.attempts | killed,
            rebuilds=self.job.order.rebuilds or ledger.rebuilds,
        ).noting(f"Build started: {self._build.trigger}.")

    def _renew(self, **changes: object) -> None:
        with self._lock:
            self._lease = self._lease.but(seen=time.time(), **changes)
            self.store.hold(self._lease)

    def _keep_alive(self) -> None:
        while not self._lease.released:
            time.sleep(_LOOK_EVERY)
            with contextlib.suppress(OSError, Conflict, StoreError):
                self._require_office()
                if abs(time.time() - self._lease.seen) >= _RENEW_EVERY:
                    self._renew()

    def _require_office(self) -> None:
        with self._lock:
            if not self._dismissed and self.store.is_dismissed(self._lease):
                self._dismissed = True
                try:
                    self._renew(released=True, stage="dismissed")
                finally:
                    self.on_dismissal()
            if self._dismissed:
                raise Conflict("The samples were purged, so this build is given up.")

    def _record(self, change: Callable[[Ledger], Ledger]) -> None:
        with self._lock:
            self._require_office()
            self.store.record(change)

    def stage(self, stage: str) -> None:
        """Raises Conflict if the lease is lost."""
        self._require_office()
        log.info("%s", stage)
        self._renew(stage=stage)

    def report(self, candidate: CandidateReport) -> None:
        """Add a candidate to this build, or bring up to date what an earlier build said of it."""
        log.info("%s: %s: %s", candidate.label, candidate.verdict, candidate.reason)
        key = candidate.signature, candidate.label

        def amend(ledger: Ledger) -> Ledger:
            builds = list(ledger.builds)
            for index, build in reversed(list(enumerate(builds))):
                found = [
                    candidate if (c.signature, c.label) == key else c for c in build.candidates
                ]
                if candidate in found:
                    won = build.outcome == "undecided" and candidate.published
                    outcome = "published" if won else build.outcome
                    builds[index] = build.but(candidates=tuple(found), outcome=outcome)
                    break
            return ledger.but(builds=tuple(builds))

        if self.judging:
            self._record(amend)
        else:
            self._build = self._build.but(candidates=(*self._build.candidates, candidate))
            self._record(lambda ledger: ledger.but(running=self._build))

    def amend(self, signature: str, change: Callable[[Attempt], Attempt]) -> None:
        def changed(ledger: Ledger) -> Ledger:
            attempt = change(ledger.attempts.get(signature, Attempt()))
            return ledger.but(attempts=ledger.attempts | {signature: attempt})

        self._record(changed)

    def is_banned(self, route: Route, current: Current | None = None) -> bool:
        return any(
            each.artifact.id in ban.artifacts or (each.signature.id, each.label) in ban.recipes
            for ban in (current or self.store.current() or Current()).bans
            for each in (route, *route.whole)
        )

    def publish(self, route: Route) -> bool:
        """False if the route has just been banned. Raises Conflict if the lease is lost."""

        def publishing(current: Current) -> Current:
            if current.builder != self._lease.token:
                raise Conflict("This builder has lost its lease, and may not publish.")
            if self.is_banned(route, current):
                return current
            return current.publishing(route, time.time(), self.job.busiest, self.job.hardware)

        current = self.store.change(publishing)
        engine = current.engine(current.published)
        if engine is None or route not in engine.routes:
            return False
        self.store.note(
            f"Published engine {engine.id}: {route.label} for {route.signature}, "
            f"whose module call is {route.speedup:.1f} times as fast as the original's."
        )
        return True

    def certify(self, route: Route) -> None:
        """Write down what the gate has found anew of a route that is published."""
        self._require_office()
        self.store.change(lambda current: current.certifying(route))
        self.store.note(f"Gated again: {route.label} for {route.signature}.")

    def conclude(self, signature: str, attempt: Attempt) -> None:
        log.info("%s: %s", attempt.outcome, attempt.reason)
        self._ended[signature] = attempt
        self.amend(signature, lambda _: attempt)

    def abandon(
        self,
        outcome: BuildOutcome,
        reason: str,
        final: bool,
        only: str | None = None,
        refusal: Refusal | None = None,
    ) -> None:
        """Conclude one signature, or all that are still open, without a result."""
        for signature, earlier in self.earlier.items():
            if signature not in self._ended and only in (None, signature):
                attempt = self.store.ledger().attempts.get(signature, earlier)
                attempt = attempt.but(setbacks=earlier.setbacks)  # this try counts only once
                self.conclude(signature, _set_back(attempt, outcome, reason, final, refusal))

    def cut_short(self, reason: str, final: bool) -> None:
        """End the build at a limit. What it has published stands, and may be rebuilt."""
        reason = f"The build was stopped: {reason}"
        for signature in {c.signature for c in self._build.candidates if c.published}:
            self.amend(signature, lambda a: a.but(traffic=a.traffic.but(start=time.time())))
            self.abandon("published", reason, False, signature)
        self.abandon("failed" if final else "skipped", reason, final)
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._ended and not self.judging:
                rank = get_args(BuildOutcome).index
                lead = min(self._ended.values(), key=lambda attempt: rank(attempt.outcome))
                build = self._build.but(
                    finished=time.time(), outcome=lead.outcome, reason=lead.reason
                )
                note = f"Build finished: {build.reason}"
                self._record(lambda ledger: ledger.finishing(build).noting(note))
            elif refused := [a.reason for a in self._ended.values() if a.outcome == "refused"]:
                self._record(lambda ledger: ledger.noting(f"On fresh rows: {refused[0]}"))
            self._record(lambda ledger: ledger.but(runs=ledger.runs + 1))
            self._renew(released=True)


def new_lease(job: Job) -> Lease:
    process, token, trigger = Process.current(), uuid.uuid4().hex, job.order.trigger
    return Lease(process=process, seen=time.time(), token=token, job=job.id, trigger=trigger)


def _set_back(
    attempt: Attempt, outcome: BuildOutcome, reason: str, final: bool, refusal: Refusal | None
) -> Attempt:
    ended = attempt.but(outcome=outcome, reason=reason, final=final, refusal=refusal)
    return ended.but(time=time.time(), setbacks=attempt.setbacks + 1, pending=())
