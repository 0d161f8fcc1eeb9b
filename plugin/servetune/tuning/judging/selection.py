"""One signature's candidates against the gate, the clock and what serves now."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from servetune.accuracy.verdict import Verdict
from servetune.errors import Conflict, StoreError, one_line
from servetune.model.route import LoadedRoute
from servetune.settings import Settings
from servetune.store.manifests import Route
from servetune.store.records import BuildOutcome, CandidateReport, Pending
from servetune.tuning.judging.choice import WORTH_ACCURACY, Entrant, Terms, objection
from servetune.tuning.judging.gate import QUICK_ROWS, Exam, Gate
from servetune.tuning.judging.race import Race
from servetune.tuning.shapes.proved import ProvedShapes

_EXTENSIONS = 3  # of a race whose noise leaves the choice open
_REMEDIES = {
    "slow": "If that gain is worth having, lower servetune.min_speedup.",
    "refuse": "If such answers will do, widen servetune.gate. Else try other precisions.",
    "failed": "Try another of servetune.backends, or name a part in servetune.modules.",
}

log = logging.getLogger("servetune")


class Selection(ABC):
    """Takes each candidate that passes and is the best choice so far."""

    def __init__(
        self,
        gate: Gate,
        settings: Settings,
        threads: int,
        stage: Callable[[str], object],
        rest: float = 0,
    ) -> None:
        """`stage` is told each step. `rest` is as in `Terms`."""
        self.samples, self.stage = gate.samples, stage
        self._gate, self._settings, self._threads, self._rest = gate, settings, threads, rest
        self.reports: list[CandidateReport] = []
        self.pending: list[Pending] = []
        self.first_pending = 0.0
        """When the gate first left a candidate undecided."""
        self.published: Route | None = None
        self._last_published: dict[str, Route] = {}
        """By backend."""
        self.holder: LoadedRoute | None = None
        """The route to beat. Without one, it is the original."""
        self._same_build = False
        self.partners: list[Route] = []
        """Routes that passed, and were clearly the faster of a race for some sizes of call."""

    @abstractmethod
    def _load(self, route: Route, folder: Path) -> LoadedRoute: ...

    @abstractmethod
    def _keep(self, route: Route, folder: Path) -> None:
        """Save the files of a candidate that wins, or yet may."""

    @abstractmethod
    def _tell(self, report: CandidateReport) -> None: ...

    def _publish(self, route: Route) -> bool:
        return True

    def _is_banned(self, route: Route) -> bool:
        return False

    def may_share(self, one: Route, other: Route) -> bool:
        """Whether the two could serve together, each for some sizes of call."""
        return False

    def too_small(self) -> str | None:
        """Why even an engine that took no time would not be chosen."""
        if not self._settings.min_speedup or (share := 1 / (1 + self._rest)) > WORTH_ACCURACY:
            return None
        return (
            f"Nothing was built: the module takes {share:.1%} of the handler's time, and an engine "
            f"must save {WORTH_ACCURACY:.0%} of it. servetune.min_speedup: 0 turns this rule off."
        )

    def report(
        self, label: str, precision: str, verdict: Any, reason: str, **more: Any
    ) -> CandidateReport:
        signature = self.samples.signature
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
        self._tell(report)
        return report

    def failed(self, label: str, precision: str, error: Exception) -> CandidateReport:
        """A fault of the store is no candidate's, and is raised again."""
        if isinstance(error, (Conflict, StoreError, OSError)):
            raise error
        log.error("Candidate %s failed.", label, exc_info=error)
        return self.report(label, precision, "failed", one_line(error))

    def enter(
        self, route: Route, folder: Path, proved: ProvedShapes | None, exam: Exam
    ) -> tuple[CandidateReport, bool]:
        """Race, gate and perhaps publish a candidate. Also says whether it was fast enough.

        A pending candidate comes with its exam, and with nothing `proved`: its corners were tried.
        """
        label, precision = route.label, route.precision
        if self._is_banned(route):
            reason = "the same engine was rolled back or withdrawn"
            return self.report(label, precision, "skipped", reason), False
        loaded = None
        try:
            loaded = self._load(route, folder)
            return self._run(loaded, folder, proved, exam)
        except Exception as error:  # noqa: BLE001 - it ends only this candidate
            return self.failed(label, precision, error), False
        finally:
            if loaded and loaded is not self.holder:
                loaded.close()

    def _run(
        self, loaded: LoadedRoute, folder: Path, proved: ProvedShapes | None, exam: Exam
    ) -> tuple[CandidateReport, bool]:
        route, holder, started = loaded.route, self.holder, time.time()
        self.stage(f"racing {route.label}")
        self.samples.refresh()
        race = self._race(loaded, holder)
        shares = holder and self.may_share(route, holder.route) and race.division()
        if holder and not shares and (report := self._outrun(race, route)):
            return report, False

        self.stage(f"gating {route.label}")
        self.samples.refresh()
        verdict = self._gate.examine(loaded, exam, QUICK_ROWS)
        against = self._objection(race, self._gate.certified(route, exam, verdict))
        fast = against is None
        if (fast or shares) and verdict.outcome != "refuse":
            verdict = self._gate.examine(loaded, exam)
        if proved and verdict.outcome != "refuse":
            fault = self._gate.check_corners(loaded, proved, exam)
            verdict = Verdict("refuse", fault, verdict.figures) if fault else verdict

        reason, published = verdict.reason, False
        original_ms, engine_ms, *held = race.results()[:, 0].tolist()
        rivalry = _rivalry(race, holder)
        route = self._gate.certified(route, exam, verdict)
        route = route.but(original_ms=original_ms, engine_ms=engine_ms)
        if holder and shares and verdict.outcome == "pass":
            self._keep(route, folder)
            self.partners += [holder.route, route]
        if verdict.outcome != "refuse" and not fast:
            reason += f"; {against}"
        elif verdict.outcome != "refuse":
            self._keep(route, folder)
            if verdict.outcome == "undecided":
                self.first_pending = self.first_pending or started
                self.pending.append(
                    Pending(route=route, evidence=exam.evidence, judged=tuple(exam.judged))
                )
            elif published := self._publish(route):
                if holder:
                    times = held[0] / engine_ms
                    reason += f"; {times:.2f} times as fast as {holder.route.label} in its race"
                    holder.close()
                loaded.take(route)
                self.holder, self.published, self._same_build = loaded, route, True
                self._last_published[route.backend] = route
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
            too_slow=not fast,
            **rivalry,
        )
        return report, fast

    def _race(self, *routes: LoadedRoute | None) -> Race:
        return Race(self.samples, [route for route in routes if route], self._threads)

    def _outrun(self, race: Race, route: Route) -> CandidateReport | None:
        """No gate for one that would lose to what serves even if its answers were exact."""
        exact = route.but(distance=0.0, close_share=0.0)
        if not (self._settings.min_speedup and (against := self._objection(race, exact))):
            return None
        original_ms, engine_ms, _ = race.results()[:, 0].tolist()
        times = {"speedup": round(original_ms / engine_ms, 2), "latency_ms": round(engine_ms, 3)}
        reason = f"too slow to be worth gating: {against}"
        more = times | _rivalry(race, self.holder) | {"too_slow": True}
        return self.report(route.label, route.precision, "skipped", reason, **more)

    def _objection(self, race: Race, candidate: Route) -> str | None:
        holder, terms = self.holder, Terms(self._settings.min_speedup, self._rest, self._same_build)

        def entrant(route: Route, ms: np.ndarray) -> Entrant:
            close = min(route.close_share, self._settings.close_calls)
            apart = self.samples.rows_apart if route.rows_apart else None
            return Entrant(route.label, ms, route.distance, close * (apart.cost if apart else 1))

        for extensions in range(_EXTENSIONS, -1, -1):
            original, times, *held = race.results()
            rival = entrant(holder.route, held[0]) if holder else None
            sides = entrant(candidate, times), rival, Entrant("the original", original), terms
            found = objection(*sides)
            if not extensions or (found is None) == (objection(*sides, noise=False) is None):
                break
            race.extend()
        return found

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

    def favourite(self, backend: str) -> Route | None:
        """Of one backend's, what would most likely serve once all is decided."""
        routes = [pending.route for pending in self.pending] + [*self._last_published.values()]
        routes = [route for route in routes if route.backend == backend]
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
        if reason := self.too_small():
            return "refused", reason
        tried = [report for report in self.reports if report.verdict != "skipped"]
        order = "pass", "undecided", "refuse", "failed", "skipped"
        best = min(tried or self.reports, key=lambda r: order.index(r.verdict), default=None)
        best = next((r for r in tried if r.verdict == "refuse" and not r.too_slow), best)
        detail = f" ({best.label}: {best.reason})" if best else ""
        if best and best.verdict == "failed":
            return "failed", f"Every candidate failed{detail}. {_REMEDIES['failed']}"
        remedy = _REMEDIES["slow" if best and best.too_slow else "refuse"]
        return "refused", f"No candidate was both accurate and faster{detail}. {remedy}"

    def close(self) -> None:
        if self.holder:
            self.holder.close()


def _rivalry(race: Race, holder: LoadedRoute | None) -> dict[str, Any]:
    if holder is None:
        return {}
    _, own, held = race.results()[:, 0].tolist()
    return {"rival": holder.route.label, "over_rival": round(held / own, 2)}


def _rank(route: Route, rivals: Collection[Route]) -> tuple[bool, float]:
    """A guess, from separate races: the most accurate of those that are about the fastest."""
    fastest = max(rival.speedup for rival in rivals)
    near = route.speedup >= (1 - 2 * WORTH_ACCURACY) * fastest
    return not near, route.distance if near else -route.speedup
