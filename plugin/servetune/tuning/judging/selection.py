"""One signature's candidates against the gate, the clock and what serves now."""

from __future__ import annotations

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from servetune.accuracy.verdict import RULES, Verdict
from servetune.errors import Conflict, StoreError, one_line
from servetune.model.route import LoadedRoute
from servetune.store.manifests import Route
from servetune.store.records import BuildOutcome, CandidateReport, Pending
from servetune.tuning.job.journal import Journal
from servetune.tuning.judging.choice import WORTH_ACCURACY, Entrant, Terms, objection
from servetune.tuning.judging.gate import QUICK_ROWS, Exam, Gate
from servetune.tuning.judging.incumbent import Incumbent, load
from servetune.tuning.judging.race import Race
from servetune.tuning.original.samples import Samples
from servetune.tuning.shapes.shape_range import ShapeRange

_EXTENSIONS = 3  # of a race whose noise leaves the choice open
_CLEARLY_SLOWER = 1.1

log = logging.getLogger("servetune")


class Selection:
    """Publishes each candidate that passes and is the best choice so far."""

    def __init__(self, samples: Samples, journal: Journal) -> None:
        self._samples, self._journal, self._store = samples, journal, journal.store
        self._settings = journal.job.settings
        self._gate = Gate(samples, self._settings.gate)
        self.reports: list[CandidateReport] = []
        self.pending: list[Pending] = []
        self.published: Route | None = None
        self._incumbent = Incumbent(samples, journal, self._gate)
        self.holder = self._incumbent.loaded
        """The route to beat. Without one, it is the original."""

    def load(self, route: Route, folder: Path) -> LoadedRoute:
        return load(route, folder, self._samples, self._journal)

    def report(
        self, label: str, precision: str, verdict: Any, reason: str, **more: Any
    ) -> CandidateReport:
        signature = self._samples.signature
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
        self, route: Route, folder: Path, shape_range: ShapeRange | None, exam: Exam | None = None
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
            return self._run(loaded, folder, shape_range, exam or Exam())
        except (Conflict, StoreError, OSError):
            raise
        except Exception as error:
            log.exception("Candidate %s failed.", label)
            return self.report(label, precision, "failed", one_line(error)), False
        finally:
            if loaded and loaded is not self.holder:
                loaded.close()

    def _run(
        self, loaded: LoadedRoute, folder: Path, shape_range: ShapeRange | None, exam: Exam
    ) -> tuple[CandidateReport, bool]:
        route, holder = loaded.route, self.holder
        self._journal.stage(f"racing {route.label}")
        self._samples.refresh()
        race = Race(
            self._samples, [loaded, *([holder] if holder else [])], self._journal.job.threads
        )

        self._journal.stage(f"gating {route.label}")
        self._samples.refresh()
        verdict = self._gate.examine(loaded, exam, QUICK_ROWS)
        against = self._objection(race, self._gate.certified(route, exam, verdict))
        fast = against is None
        if fast and verdict.outcome != "refuse":
            verdict = self._gate.examine(loaded, exam)
        if shape_range and verdict.outcome != "refuse":
            fault = self._gate.check_corners(loaded, shape_range, exam)
            verdict = Verdict("refuse", fault, verdict.figures) if fault else verdict

        reason, published = verdict.reason, False
        original_ms, engine_ms, *held = race.results()[:, 0].tolist()
        route = self._gate.certified(route, exam, verdict)
        route = route.but(original_ms=original_ms, engine_ms=engine_ms)
        if verdict.outcome != "refuse" and not fast:
            reason += f"; {against}"
        elif verdict.outcome != "refuse":
            if shape_range:
                self._store.put_artifact(folder, route.artifact)
            if verdict.outcome == "undecided":
                self.pending.append(
                    Pending(route=route, evidence=exam.evidence, judged=tuple(exam.judged))
                )
            elif published := self._journal.publish(route):
                if holder:
                    times = held[0] / engine_ms
                    reason += f"; {times:.2f} times as fast as {holder.route.label} in its race"
                    holder.close()
                loaded.take(route)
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

    def _objection(self, race: Race, candidate: Route) -> str | None:
        job, holder = self._journal.job, self.holder
        own = self.published is not None or (self._journal.judging and holder is not None)
        terms = Terms(self._settings.min_speedup, job.rest.get(candidate.signature.module, 0), own)

        def entrant(route: Route, ms: np.ndarray) -> Entrant:
            close = min(route.close_share, self._settings.close_calls)
            return Entrant(route.label, ms, route.distance, close)

        for extensions in range(_EXTENSIONS, -1, -1):
            original, times, *held = race.results()
            rival = entrant(holder.route, held[0]) if holder else None
            sides = entrant(candidate, times), rival, Entrant("the original", original), terms
            found = objection(*sides)
            if not extensions or (found is None) == (objection(*sides, noise=False) is None):
                break
            race.extend()
        return found

    def dismiss_incumbent(self) -> None:
        """After the last candidate: withdraw what serves, if it is unfit or slow by now."""
        reason, holder = self._incumbent.unfit, self.holder
        if holder and not self.published and self._settings.min_speedup >= 1:
            original, engine = Race(self._samples, [holder], self._journal.job.threads).results()
            if np.quantile(engine / original, 0.05) > _CLEARLY_SLOWER:
                reason = f"it takes {engine[0] / original[0]:.1f} times as long as the original."
                holder.close()
                self.holder = None
        if reason and not self.published:
            self._incumbent.withdraw(reason)

    @property
    def is_outdated(self) -> bool:
        """Whether what serves is still to be decided under today's rules."""
        return self.holder is not None and self.holder.route.gated < RULES

    def still_pending(self) -> tuple[Pending, ...]:
        """The undecided candidates that a later winner has not overtaken, the best first."""
        won = self.published
        worthy = [
            pending
            for pending in self.pending
            if not won
            or pending.route.speedup > won.speedup
            or pending.route.distance < won.distance
        ]
        return tuple(sorted(worthy, key=lambda p: _rank(p.route, [w.route for w in worthy]))[:3])

    def favourite(self) -> Route | None:
        """What will most likely serve, once all is decided."""
        routes = [p.route for p in self.pending] + ([self.published] if self.published else [])
        return min(routes, key=lambda route: _rank(route, routes), default=None)

    def result(self) -> tuple[BuildOutcome, str]:
        pending = self.still_pending()
        waiting = ""
        if pending:
            label = pending[0].route.label
            why = next(r.reason for r in reversed(self.reports) if r.label == label)
            waiting = f" {label} is undecided: {why}."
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


def _rank(route: Route, rivals: Collection[Route]) -> tuple[bool, float]:
    """A guess, from separate races: the most accurate of those that are about the fastest."""
    fastest = max(rival.speedup for rival in rivals)
    near = route.speedup >= (1 - 2 * WORTH_ACCURACY) * fastest
    return not near, route.distance if near else -route.speedup
