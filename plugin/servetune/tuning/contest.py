"""One signature's candidates against the gate, the clock and what serves now."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import Any

from servetune.accuracy.verdict import Verdict
from servetune.errors import Conflict, Damaged, StoreError, one_line
from servetune.model.route import LoadedRoute
from servetune.store.manifests import Ban, Current, Route
from servetune.store.records import BuildOutcome, CandidateReport, Pending
from servetune.tuning.gate import QUICK_ROWS, Exam, Gate
from servetune.tuning.journal import Journal
from servetune.tuning.race import race
from servetune.tuning.reach import Reach
from servetune.tuning.study import Study

_CLEARLY_FASTER = 1.03  # to replace an engine of the same build

log = logging.getLogger("servetune")


class Contest:
    """Publishes each candidate that passes and is the fastest so far."""

    def __init__(self, study: Study, journal: Journal) -> None:
        self._study, self._journal, self._store = study, journal, journal.store
        self._settings = journal.job.settings
        self._gate = Gate(study, self._settings.gate)
        self.reports: list[CandidateReport] = []
        self.pending: list[Pending] = []
        self.published: Route | None = None
        self.holder: LoadedRoute | None = None
        """The route to beat. Without one, it is the original."""
        self._defend()

    def load(self, route: Route, folder: Path) -> LoadedRoute:
        device, threads = self._study.original.device, self._journal.job.threads
        loaded = LoadedRoute(route, folder, device, threads, self._settings.engine_memory)
        loaded.warm()
        return loaded

    def _defend(self) -> None:
        """What serves now must pass again, on the new samples, to be the one to beat."""
        current = self._store.current() or Current()
        engine = current.engine(current.published)
        route = engine.route(self._study.signature.id) if engine else None
        if engine is None or route is None:
            return
        self._journal.stage(f"checking engine {engine.id} again")
        try:
            loaded = self.load(route, self._store.fetch(route.artifact))
        except Damaged as error:
            self._store.ban(
                Ban(engine=engine.id, kind="damaged", reason=str(error), time=time.time())
            )
            return
        verdict = (
            None if self._journal.judging else self._gate.examine(loaded, Exam(), 2 * QUICK_ROWS)
        )
        if verdict and verdict.outcome == "refuse":
            loaded.close()
            self._store.ban(
                Ban(
                    engine=engine.id,
                    kind="withdrawn",
                    reason=f"on new samples, {verdict.reason}.",
                    time=time.time(),
                    artifacts=(route.artifact.id,),
                )
            )
        else:
            self.holder = loaded

    def report(
        self, label: str, precision: str, verdict: Any, reason: str, **more: Any
    ) -> CandidateReport:
        signature = self._study.signature
        report = CandidateReport(
            signature=signature.id,
            module=signature.module,
            label=label,
            precision=precision,
            verdict=verdict,
            reason=reason,
            **more,
        )
        self.reports.append(report)
        self._journal.report(report)
        return report

    def enter(
        self, route: Route, folder: Path, reach: Reach | None, exam: Exam | None = None
    ) -> tuple[CandidateReport, bool]:
        """Race, gate and perhaps publish a candidate. Also says whether it was fast enough.

        A pending candidate comes with its exam, and with no `reach`: its corners are checked.
        """
        label, precision = route.label, route.precision
        if self._journal.is_banned(route):
            reason = "the same engine was rolled back or withdrawn"
            return self.report(label, precision, "skipped", reason), False
        loaded = None
        try:
            loaded = self.load(route, folder)
            return self._run(loaded, folder, reach, exam or Exam())
        except (Conflict, StoreError, OSError):
            raise
        except Exception as error:
            log.exception("Candidate %s failed.", label)
            return self.report(label, precision, "failed", one_line(error)), False
        finally:
            if loaded and loaded is not self.holder:
                loaded.close()

    def _run(
        self, loaded: LoadedRoute, folder: Path, reach: Reach | None, exam: Exam
    ) -> tuple[CandidateReport, bool]:
        route, holder = loaded.route, self.holder
        self._journal.stage(f"racing {route.label}")
        self._study.refresh()
        routes = [loaded, *([holder] if holder else [])]
        original_ms, engine_ms, *held = race(self._study, routes, self._journal.job.threads)
        margin = (held[0] if held else original_ms) / engine_ms
        own = self.published is not None or (self._journal.judging and holder is not None)
        needed = _CLEARLY_FASTER if own else self._settings.min_speedup
        fast = margin >= needed

        self._journal.stage(f"gating {route.label}")
        self._study.refresh()
        verdict = (
            self._gate.examine(loaded, exam)
            if fast
            else self._gate.examine(loaded, exam, QUICK_ROWS)
        )
        if reach and verdict.outcome != "refuse":
            fault = self._gate.check_corners(loaded, reach, exam)
            verdict = Verdict("refuse", fault, verdict.figures) if fault else verdict

        reason, published = verdict.reason, False
        route = route.but(
            tolerance=exam.tolerance(),
            figures=verdict.figures,
            rows=exam.evidence.rows,
            original_ms=original_ms,
            engine_ms=engine_ms,
        )
        if verdict.outcome != "refuse" and not fast:
            rival = holder.route.label if holder else "the original"
            reason += f"; only {margin:.2f} times as fast as {rival}, where {needed:g} is needed"
        elif verdict.outcome != "refuse":
            if reach:
                self._store.put_artifact(folder, route.artifact)
            if verdict.outcome == "undecided":
                self.pending.append(
                    Pending(route=route, evidence=exam.evidence, judged=tuple(exam.judged))
                )
            elif published := self._journal.publish(route):
                if holder:
                    holder.close()
                self.holder, self.published = loaded, route
        report = self.report(
            route.label,
            route.precision,
            verdict.outcome,
            reason,
            speedup=round(route.speedup, 2),
            latency_ms=round(engine_ms, 3),
            rows=route.rows,
            figures=verdict.figures,
            published=published,
        )
        return report, fast

    def still_pending(self) -> tuple[Pending, ...]:
        """The undecided candidates that a later winner has not overtaken, the fastest first."""
        best = self.published.speedup * _CLEARLY_FASTER if self.published else 0.0
        worthy = [pending for pending in self.pending if pending.route.speedup > best]
        return tuple(sorted(worthy, key=lambda pending: -pending.route.speedup)[:3])

    def result(self) -> tuple[BuildOutcome, str]:
        pending = self.still_pending()
        waiting = ""
        if pending:
            rows = pending[0].evidence.rows
            waiting = (
                f" {pending[0].route.label} is undecided after {rows} rows and waits for more."
            )
        if self.published:
            return "published", f"It passed the gate on {self.published.rows} rows.{waiting}"
        if pending:
            return "undecided", waiting.strip()
        if self.holder:
            return "kept", "No candidate of the last build did better."
        tried = [report for report in self.reports if report.verdict != "skipped"]
        order = {"pass": 0, "undecided": 1, "refuse": 2, "failed": 3, "skipped": 4}
        best = min(tried or self.reports, key=lambda report: order[report.verdict], default=None)
        detail = f" ({best.label}: {best.reason})" if best else ""
        if best and best.verdict == "failed":
            return "failed", f"Every candidate failed{detail}."
        return "refused", f"No candidate was both accurate and faster{detail}."

    def close(self) -> None:
        if self.holder:
            self.holder.close()
