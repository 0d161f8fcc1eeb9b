"""The steps for one signature: export, profiles, then candidate after candidate."""

from __future__ import annotations

import logging
import shutil
import time
from pathlib import Path

from servetune.backends import ENGINE_FILE, TENSORRT
from servetune.backends.runner import Declined
from servetune.backends.tensorrt.engine import weights_path
from servetune.errors import Conflict, Damaged, StoreError, one_line
from servetune.policy import MOST_FAILURES
from servetune.store.manifests import Route
from servetune.store.records import Attempt, CandidateReport
from servetune.traffic.counts import class_shares
from servetune.traffic.drift import OUTSIDE_PROFILES, OUTSIDE_RANGE, Window
from servetune.traffic.layout import Shapes
from servetune.traffic.padding import Padding
from servetune.tuning.buckets import MOST_PLANS, Buckets
from servetune.tuning.contest import Contest
from servetune.tuning.gate import Exam
from servetune.tuning.journal import Journal
from servetune.tuning.reach import Reach
from servetune.tuning.recipes import Recipe
from servetune.tuning.study import Study
from servetune.tuning.workshop import Workshop

_PROMISING = 0.97  # of the best speed so far, to be worth building for fixed shapes

log = logging.getLogger("servetune")


def judge_again(study: Study, journal: Journal) -> Attempt:
    """Give the undecided candidates the rows recorded since. Nothing is built."""
    earlier, started = journal.earlier[study.signature.id], time.time()
    contest = Contest(study, journal)
    for pending in earlier.pending:
        rows = pending.evidence.rows
        try:
            folder = journal.store.fetch(pending.route.artifact)
        except Damaged as error:
            contest.report(pending.route.label, pending.route.precision, "failed", str(error))
            continue
        contest.enter(pending.route, folder, None, Exam(pending.evidence, set(pending.judged)))
        kept = contest.pending[-1:]
        if kept and kept[0].route.id == pending.route.id and kept[0].evidence.rows == rows:
            # Its guards turn the fresh rows away, and each try costs a load of the model.
            again = kept[0].but(stalls=pending.stalls + 1)
            contest.pending[-1:] = [again] if again.stalls < MOST_FAILURES else []
    outcome, reason = contest.result()
    contest.close()
    return earlier.but(
        outcome=outcome, reason=reason, pending=contest.still_pending(), judged=started
    )


class Pipeline:
    def __init__(self, study: Study, journal: Journal, work: Path) -> None:
        self._study, self._journal, self._work = study, journal, work
        self._settings = journal.job.settings
        self._earlier = journal.earlier[study.signature.id]
        self._buckets: Buckets | None = None
        """Until it has chosen `_padding`."""
        self._first_padding: Padding | None = None
        self._padding: Padding | None = None
        self._first_gated = self._best_plain = 0.0
        self._best: Recipe | None = None

    def run(self) -> Attempt:
        study, journal, job = self._study, self._journal, self._journal.job
        contest = self._contest = Contest(study, journal)
        journal.stage(f"exporting {study.signature}")
        reach = Reach(study, journal.store, self._earlier.export, self._work, job.build_threads)
        journal.amend(study.signature.id, lambda attempt: attempt.but(export=reach.export))
        journal.stage("fitting profiles")
        self._workshop = Workshop(study, reach, job, journal.store, self._work)
        obstacle = self._plan_shapes()

        missed: dict[tuple[str, bool], tuple[float, Recipe]] = {}
        for recipe in self._workshop.recipes():
            passed = {report.precision for report in contest.reports if report.verdict == "pass"}
            if reason := recipe.impossible or obstacle:
                contest.report(recipe.label, recipe.precision, "skipped", reason)
            elif passed.isdisjoint(recipe.unless):
                report, fast = self._try(recipe)
                ours = recipe.quantized and not recipe.by_modelopt
                if ours and report.verdict == "refuse" and fast:
                    # One search for each kind: its first recipe is its most accurate.
                    kind = recipe.precision, recipe.calibrated
                    missed.setdefault(kind, (report.speedup or 0.0, recipe))
        self._search(list(missed.values()))
        if self._best and (fused := self._workshop.fused(self._best)):
            self._try(fused)

        outcome, reason = contest.result()
        lasting = outcome == "published" and job.order.trigger != "engine withdrawn"
        setbacks = 0 if lasting else self._earlier.setbacks + 1
        attempt = Attempt(
            time=time.time(),
            outcome=outcome,
            reason=reason,
            final=outcome == "failed" and setbacks >= MOST_FAILURES,
            setbacks=setbacks,
            traffic=self._traffic(),
            export=reach.export,
            pending=contest.still_pending(),
            judged=self._first_gated,
        )
        contest.close()
        return attempt

    def _plan_shapes(self) -> str | None:
        """Choose the first fixed shapes, where there must be some. Returns why none would pay."""
        workshop, reach = self._workshop, self._workshop.reach
        if workshop.padding is None:
            return None
        buckets = Buckets(workshop.padding, workshop.points, workshop.envelope, self._study, reach)
        self._buckets = buckets
        if not workshop.fixed_only:
            return None
        share = buckets.best_share()
        if (1 - share) * self._settings.min_speedup > 1:
            return (
                f"TensorRT-RTX is given only fixed shapes, and the best {MOST_PLANS} hold "
                f"{share:.0%} of the calls; install tensorrt, or bring inputs to a few sizes"
            )
        room = self._settings.engine_memory // reach.export.artifact.size
        self._first_padding = buckets.first(room)
        return None

    def _try(self, recipe: Recipe) -> tuple[CandidateReport, bool]:
        """The candidate, and then at the best fixed shapes if it is accurate and among the best."""
        report, fast = self._enter(recipe, recipe.label, self._first_padding)
        speedup = report.speedup or 0.0
        if report.verdict in ("pass", "undecided"):
            self._best = recipe if fast else self._best
            self._best_plain = max(self._best_plain, speedup)
            if self._padding and speedup >= _PROMISING * self._best_plain:
                kind = "pad" if self._padding.axes else "exact"
                self._enter(recipe, f"{recipe.label}+{kind}", self._padding)
        return report, fast

    def _enter(
        self, recipe: Recipe, label: str, padding: Padding | None
    ) -> tuple[CandidateReport, bool]:
        contest, workshop = self._contest, self._workshop
        self._journal.stage(f"building {label}")
        try:
            route, folder = workshop.make(recipe, label, padding)
        except (Conflict, StoreError, OSError):
            raise
        except Exception as error:
            log.exception("Candidate %s failed.", label)
            return contest.report(label, recipe.precision, "failed", one_line(error)), False
        if workshop.cut:
            route = route.but(label=f"{label}+cut", cut=workshop.cut)
        waiting, started = len(contest.pending), time.time()
        report, fast = contest.enter(route, folder, workshop.reach)
        if len(contest.pending) > waiting:
            self._first_gated = self._first_gated or started
        if self._buckets and report.verdict in ("pass", "undecided"):
            self._padding, self._buckets = self._choose(self._buckets, route, folder), None
        shutil.rmtree(folder)
        return report, fast

    def _choose(self, buckets: Buckets, route: Route, folder: Path) -> Padding | None:
        """The fixed shapes are chosen once, by timing the first engine that works."""
        shared, each = route.artifact.size, 0
        if route.padding:  # a plan for each shape
            weights = weights_path(folder / ENGINE_FILE[TENSORRT])
            shared = weights.stat().st_size if weights.exists() else 0
            each = (route.artifact.size - shared) // len(route.padding.buckets)
        self._journal.stage("choosing fixed shapes")
        loaded = self._contest.load(route, folder)
        try:
            return buckets.by_cost(loaded, self._settings.engine_memory - shared, each)
        except Declined:
            return None
        finally:
            loaded.close()

    def _search(self, missed: list[tuple[float, Recipe]]) -> None:
        """Rescue a quantized candidate that was fast but wrong, by sparing some layers."""
        contest, seconds = self._contest, self._settings.search_time
        deadline = time.monotonic() + seconds
        # With level channels the fewest layers need sparing, whichever was a shade faster.
        for speedup, recipe in sorted(missed, key=lambda pair: (not pair[1].levelled, -pair[0])):
            rivals = [report.speedup or 0.0 for report in contest.reports if report.published]
            if time.monotonic() >= deadline or speedup < 1.1 * max(rivals, default=0.0):
                continue
            self._journal.stage(f"finding the layers that {recipe.label} harms")
            try:
                milder = self._workshop.milder(recipe, seconds / 10)
            except (Conflict, StoreError, OSError):
                raise
            except Exception:
                log.exception("The layers could not be ranked.")
                return
            for variant in milder:
                report, fast = self._try(variant)
                if report.verdict == "pass" or not fast or time.monotonic() >= deadline:
                    break

    def _traffic(self) -> Window:
        """The traffic that this build saw, and how much of it what now serves turns away."""
        study, holder = self._study, self._contest.holder
        mix = study.mix()
        shares = {OUTSIDE_PROFILES: 0.0, OUTSIDE_RANGE: study.absurd_share}
        if holder:
            envelope, padding = holder.route.envelope, holder.route.padding

            def takes(shapes: Shapes) -> bool:
                unheld = self._workshop.fixed_only and padding and not padding.bucket(shapes)
                return envelope.admits(shapes) and not unheld

            outside = sum(share for shapes, share in mix.items() if not takes(shapes))
            shares[OUTSIDE_PROFILES] = outside / sum(mix.values())
            shares[OUTSIDE_RANGE] += study.share_outside(envelope.limits)
        return Window(
            calls=study.counted_calls(),
            mix=class_shares(mix),
            misses={reason: min(1.0, share) for reason, share in shares.items()},
            start=time.time(),
        )
