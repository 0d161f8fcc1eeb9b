"""The steps for one signature: export, profiles, then candidate after candidate."""

from __future__ import annotations

import contextlib
import logging
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from servetune import backends
from servetune.backends import TENSORRT
from servetune.backends.runner import Declined
from servetune.backends.tensorrt.engine import weights_path
from servetune.errors import Conflict, Damaged, ServeTuneError, StoreError, one_line
from servetune.model.memory import names_lack_of_memory
from servetune.policy import MOST_FAILURES, NEW_RULES
from servetune.store.manifests import Route
from servetune.store.records import Attempt, CandidateReport
from servetune.traffic.counts import class_shares
from servetune.traffic.drift import OUTSIDE_PROFILES, OUTSIDE_RANGE, Window
from servetune.traffic.padding import Padding
from servetune.tuning.candidates import Candidates
from servetune.tuning.job.journal import Journal
from servetune.tuning.judging.gate import QUICK_ROWS, Exam
from servetune.tuning.judging.selection import Selection
from servetune.tuning.original.samples import Samples
from servetune.tuning.recipes import Recipe
from servetune.tuning.shapes.buckets import MOST_PLANS, Buckets
from servetune.tuning.shapes.padding_proofs import within_proof
from servetune.tuning.shapes.shape_range import ShapeRange

_PROMISING = 0.97  # of the best speed so far, to be worth building for fixed shapes

_Made = tuple[Route, Path]

log = logging.getLogger("servetune")


def judge_again(samples: Samples, journal: Journal) -> Attempt:
    """Give the undecided candidates the rows recorded since. Nothing is built."""
    earlier, started = journal.earlier[samples.signature.id], time.time()
    selection = Selection(samples, journal)
    for pending in earlier.pending:
        try:
            folder = journal.store.fetch(pending.route.artifact)
        except Damaged as error:
            selection.report(pending.route.label, pending.route.precision, "failed", str(error))
            continue
        exam = Exam(pending.evidence, set(pending.judged), saturation=pending.route.saturation)
        selection.enter(pending.route, folder, None, exam)
        kept = selection.pending[-1:]
        if kept and kept[0].route.id == pending.route.id and exam.judged == set(pending.judged):
            # Its guards turn the fresh rows away, and each try costs a load of the model.
            again = kept[0].but(stalls=pending.stalls + 1)
            selection.pending[-1:] = [again] if again.stalls < MOST_FAILURES else []
    outcome, reason = selection.result()
    selection.close()
    return earlier.but(
        outcome=outcome, reason=reason, pending=selection.still_pending(), judged=started
    )


class Pipeline:
    def __init__(self, samples: Samples, journal: Journal, work: Path) -> None:
        self._samples, self._journal, self._work = samples, journal, work
        self._settings = journal.job.settings
        self._earlier = journal.earlier[samples.signature.id]
        self._buckets: Buckets | None = None
        self._first_padding: Padding | None = None
        self._first_gated = self._best_plain = 0.0
        self._tried: dict[str, Recipe] = {}
        self._spent: dict[str, Collection[int]] = {}
        """By label, the rows that its gate left out."""
        self._refused_on: dict[str, set[int]] = {}
        """By label, the rows on which a candidate was refused."""

    def run(self) -> Attempt:
        samples, journal, job = self._samples, self._journal, self._journal.job
        selection = self._selection = Selection(samples, journal)
        if job.order.trigger == NEW_RULES and selection.holder and not self._earlier.pending:
            return self._kept()
        journal.stage(f"exporting {samples.signature}")
        shape_range = ShapeRange(
            samples, journal.store, self._earlier.export, self._work, job.build_threads
        )
        journal.amend(samples.signature.id, lambda attempt: attempt.but(export=shape_range.export))
        journal.stage("fitting profiles")
        self._candidates = Candidates(samples, shape_range, job, journal.store, self._work)
        obstacle = self._plan_shapes()

        missed: dict[tuple[str, bool], tuple[float, Recipe]] = {}
        for recipe in self._candidates.recipes():
            passed = {report.precision for report in selection.reports if report.verdict == "pass"}
            if reason := recipe.impossible or obstacle:
                selection.report(recipe.label, recipe.precision, "skipped", reason)
            elif passed.isdisjoint(recipe.unless):
                report, fast = self._try(recipe)
                ours = recipe.quantized and not recipe.by_modelopt
                if ours and report.verdict == "refuse" and fast:
                    # One search for each kind: its first recipe is its most accurate.
                    kind = recipe.precision, recipe.calibrated
                    missed.setdefault(kind, (report.speedup or 0.0, recipe))
        self._search(list(missed.values()))
        best = selection.favourite()
        if best and (fused := self._candidates.fused(self._tried[best.label])):
            self._try(fused, self._spent.get(self._tried[best.label].label, ()))
        selection.dismiss_incumbent()

        outcome, reason = selection.result()
        lasting = outcome == "published" and job.order.trigger != "engine withdrawn"
        setbacks = 0 if lasting else self._earlier.setbacks + 1
        passing = any(names_lack_of_memory(report.reason) for report in selection.reports)
        attempt = Attempt(
            time=time.time(),
            outcome=outcome,
            reason=reason,
            final=outcome == "failed" and setbacks >= MOST_FAILURES and not passing,
            setbacks=setbacks,
            traffic=self._traffic(),
            export=shape_range.export,
            pending=selection.still_pending(),
            judged=self._first_gated,
            scarce=self._scarce(),
        )
        selection.close()
        return attempt

    def _kept(self) -> Attempt:
        """What serves has not failed the new rules, so there is nothing to build."""
        outdated = self._selection.is_outdated
        self._selection.close()
        reason = "It has passed this release's gate."
        if outdated:
            reason = "It will be gated again when there are twice as many rows."
        return self._earlier.but(
            outcome="kept",
            reason=reason,
            scarce=self._scarce() if outdated else None,
        )

    def _scarce(self) -> int | None:
        rows = self._samples.recorded_rows
        return rows if rows < self._settings.min_samples or self._selection.is_outdated else None

    def _plan_shapes(self) -> str | None:
        """Choose the first fixed shapes, where there must be some. Returns why none would pay."""
        candidates, shape_range = self._candidates, self._candidates.shape_range
        if candidates.padding is None:
            return None
        buckets = Buckets(
            candidates.padding, candidates.points, candidates.envelope, self._samples, shape_range
        )
        self._buckets = buckets
        if not candidates.fixed_only:
            return None
        share = buckets.best_share()
        if (1 - share) * self._settings.min_speedup > 1:
            return (
                f"TensorRT-RTX is given only fixed shapes, and the best {MOST_PLANS} hold "
                f"{share:.0%} of the calls; install tensorrt, or bring inputs to a few sizes"
            )
        # At the most, a plan holds all the weights, at half their size.
        room = 2 * self._settings.engine_memory // shape_range.export.artifact.size
        self._first_padding = buckets.first(room)
        return None

    def _try(self, recipe: Recipe, spent: Collection[int] = ()) -> tuple[CandidateReport, bool]:
        """The candidate, and then at the best fixed shapes if it is accurate and among the best."""
        report, fast, made = self._enter(recipe, recipe.label, self._first_padding, spent)
        speedup, padding = report.speedup or 0.0, None
        if made and report.verdict in ("pass", "undecided"):
            self._best_plain = max(self._best_plain, speedup)
            if self._buckets and speedup >= _PROMISING * self._best_plain:
                padding = self._choose(self._buckets, *made)
        _discard(made)
        if padding:
            label = f"{recipe.label}+{'pad' if padding.axes else 'exact'}"
            _discard(self._enter(recipe, label, padding, spent)[2])
        return report, fast

    def _enter(
        self, recipe: Recipe, label: str, padding: Padding | None, spent: Collection[int]
    ) -> tuple[CandidateReport, bool, _Made | None]:
        """The gate leaves out the `spent` rows."""
        selection, candidates = self._selection, self._candidates
        self._journal.stage(f"building {label}")
        try:
            route, folder = candidates.make(recipe, label, padding)
        except (Conflict, StoreError, OSError):
            raise
        except Exception as error:
            log.exception("Candidate %s failed.", label)
            return selection.report(label, recipe.precision, "failed", one_line(error)), False, None
        if candidates.cut:
            route = route.but(label=f"{label}+cut", cut=candidates.cut)
        route, exam = within_proof(route, self._samples), Exam(judged=set(spent))
        self._tried[route.label], self._spent[recipe.label] = recipe, spent
        waiting, started = len(selection.pending), time.time()
        report, fast = selection.enter(route, folder, candidates.shape_range, exam)
        if report.verdict == "refuse":
            self._refused_on[recipe.label] = exam.judged
        if len(selection.pending) > waiting:
            self._first_gated = self._first_gated or started
        return report, fast, (route, folder)

    def _choose(self, buckets: Buckets, route: Route, folder: Path) -> Padding | None:
        """Fixed shapes for a candidate, by the time and the memory that it takes."""
        engine, memory = folder / backends.get(TENSORRT).engine_file, self._settings.engine_memory
        weights = weights_path(engine)
        shared = weights.stat().st_size if weights.exists() else 0
        plans = len(route.padding.buckets if route.padding else route.envelope.boxes)
        each = (route.artifact.size - shared) // plans
        self._journal.stage("choosing fixed shapes")
        try:
            with contextlib.closing(self._selection.load(route, folder)) as loaded:
                return buckets.by_cost(loaded, max(memory - shared, memory // 2), each)
        except (Declined, RuntimeError, ServeTuneError):
            log.exception("No fixed shapes could be chosen.")
            return None

    def _search(self, missed: list[tuple[float, Recipe]]) -> None:
        """Rescue a quantized candidate that was fast but wrong, by sparing some layers.

        Each variant is tried because the one before was refused, so it is gated on other rows.
        Else one would in the end pass by luck.
        """
        selection, seconds = self._selection, self._settings.search_time
        deadline = time.monotonic() + seconds
        # With level channels the fewest layers need sparing, whichever was a shade faster.
        for speedup, recipe in sorted(missed, key=lambda pair: (not pair[1].levelled, -pair[0])):
            rivals = [report.speedup or 0.0 for report in selection.reports if report.published]
            if time.monotonic() >= deadline or speedup < 1.1 * max(rivals, default=0.0):
                continue
            self._journal.stage(f"finding the layers that {recipe.label} harms")
            try:
                milder = self._candidates.milder(recipe, seconds / 10)
            except (Conflict, StoreError, OSError):
                raise
            except Exception:
                log.exception("The layers could not be ranked.")
                return
            spent = self._refused_on.get(recipe.label, set())
            for variant in milder:
                report, fast = self._try(variant, spent)
                spent = self._refused_on.get(variant.label, spent)
                waits = report.verdict == "undecided" and report.rows < QUICK_ROWS // 2
                if report.verdict == "pass" or waits or not fast or time.monotonic() >= deadline:
                    break

    def _traffic(self) -> Window:
        """The traffic that this build saw, and how much of it is turned away.

        An undecided candidate counts like what serves now: it may do so with no other build.
        """
        samples, selection = self._samples, self._selection
        mix = samples.mix()
        routes = [pending.route for pending in selection.still_pending()]
        routes += [selection.holder.route] if selection.holder else []

        def outside(route: Route) -> float:
            only = route.padding if self._candidates.fixed_only else None
            taken = (s for s in mix if route.envelope.admits(s) and (not only or only.bucket(s)))
            return max(0.0, 1 - sum(mix[shapes] for shapes in taken) / sum(mix.values()))

        unusual = max(
            (samples.share_outside(route.envelope.limits) for route in routes), default=0.0
        )
        misses = {
            OUTSIDE_PROFILES: max(map(outside, routes), default=0.0),
            OUTSIDE_RANGE: min(1.0, samples.absurd_share + unusual),
        }
        return Window(
            calls=samples.counted_calls(), mix=class_shares(mix), misses=misses, start=time.time()
        )


def _discard(made: _Made | None) -> None:
    if made:
        shutil.rmtree(made[1])
