"""Candidate after candidate: which to build next, for the builder and for the library."""

from __future__ import annotations

import heapq
import logging
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from servetune import backends
from servetune.backends.interface import Backend, Recipe
from servetune.errors import Conflict, StoreError
from servetune.settings import Settings
from servetune.store.manifests import Route
from servetune.store.records import CandidateReport
from servetune.traffic.padding import Padding
from servetune.tuning.judging.choice import WORTH_ACCURACY
from servetune.tuning.judging.gate import QUICK_ROWS, Exam
from servetune.tuning.judging.selection import Selection
from servetune.tuning.shapes.proved import ProvedShapes
from servetune.tuning.source import ModelSource

_PROMISING = 0.97  # of the best speed so far, to be worth building for fixed shapes
_WITHIN_REACH = 0.5  # likewise, of another backend's
_NEAR = 0.9  # of that, by the timings of its first shapes

log = logging.getLogger("servetune")


class Maker(ABC):
    """Makes one backend's candidates."""

    backend: Backend
    proved: ProvedShapes | None = None
    """If it is set, the gate also tries each profile's corners."""
    padding: Padding | None = None
    """The fixed shapes to start with, if there must be some."""
    obstacle: str | None = None
    """Why none of them would pay."""

    @abstractmethod
    def make(self, recipe: Recipe, label: str, padding: Padding | None) -> tuple[Route, Path]:
        """A route, and a new folder with its engine."""

    def start(self, recipe: Recipe, among: int) -> None:
        """It will most likely be asked to `make` this one, and may begin it `among` others."""
        return None

    def finish(self) -> None:
        """It will be asked for no more."""
        return None

    def better_shapes(self, route: Route, folder: Path, gain: float) -> Padding | None:
        """Fixed shapes at which the candidate would be faster, and `gain` times at the least."""
        return None


class _Tried(NamedTuple):
    maker: Maker
    recipe: Recipe
    spent: Collection[int]
    """The rows that its gate left out."""
    judged: Collection[int]
    """Those, and the ones on which it was refused if it was."""
    report: CandidateReport
    fast: bool
    is_plain: bool

    @property
    def is_settled(self) -> bool:
        """It passed, or was too slow to be gated: a more careful try would gain nothing."""
        verdict = self.report.verdict
        return verdict == "pass" or (verdict == "skipped" and self.report.speedup is not None)


class Pipeline:
    def __init__(
        self, source: ModelSource, makers: Iterable[Maker], selection: Selection, settings: Settings
    ) -> None:
        """Each of the `makers` begins its builds before the next is asked for."""
        self._source, self._selection = source, selection
        self._wanted, self._search_time = settings.precisions or (), settings.search_time
        self._min_speedup = settings.min_speedup
        self._tried: list[_Tried] = []
        self._makers: dict[Maker, list[Recipe]] = {}
        self._later: dict[tuple[Maker, Recipe], int] = {}
        """Builds to begin once the first candidate has been judged, each among so many."""
        try:
            for maker in makers:
                self._makers[maker] = maker.backend.candidates(source, self._wanted)
                self._start(maker)
        except BaseException:
            self._finish()
            raise

    def _start(self, maker: Maker) -> None:
        """Calibrating holds up a race, and on the CPU no engine serves before the first one."""
        own = (recipe for owner, recipe in self._recipes() if owner is maker)
        certain = [r for r in own if not (r.impossible or maker.obstacle or r.unless)]
        for recipe in certain:
            if recipe.calibrated and self._source.device.type == "cpu":
                self._later[maker, recipe] = len(certain)
            else:
                maker.start(recipe, len(certain))

    def _finish(self) -> None:
        """From the end of the queue, which would else move up while one is waited for."""
        for maker in reversed(self._makers):
            maker.finish()

    def run(self, others: Collection[Backend] = ()) -> None:
        """The selection then holds the result. The `others` have had their turn, or will."""
        try:
            self._run(others)
        finally:
            self._finish()

    def _run(self, others: Collection[Backend]) -> None:
        selection = self._selection
        for maker, recipe in self._recipes():
            passed = {t.recipe.precision for t in self._of(maker) if t.is_settled}
            if reason := recipe.impossible or maker.obstacle:
                selection.report(recipe.label, recipe.precision, "skipped", reason)
            elif not passed.isdisjoint(recipe.unless):
                continue
            elif reason := self._hopeless(maker, recipe):
                selection.report(recipe.label, recipe.precision, "skipped", reason)
            else:
                self._try(maker, recipe)
                later, self._later = self._later, {}
                for (owner, waiting), among in later.items():
                    if (owner, waiting) != (maker, recipe):
                        owner.start(waiting, among)
        for precision in self._wanted:
            able = [name for name in backends.DEVICES if precision in backends.get(name).precisions]
            if all(b.name not in able for b in (*others, *(m.backend for m in self._makers))):
                reason = f"it needs the backend {' or '.join(able)}"
                selection.report(precision, precision, "skipped", reason)
        self._search()
        for maker in self._makers:
            if favourite := selection.favourite(maker.backend.name):
                best = next(t for t in self._of(maker) if t.report.label == favourite.label)
                for variant in maker.backend.variants(best.recipe, self._source):
                    self._try(maker, variant, best.spent)

    def _hopeless(self, maker: Maker, recipe: Recipe) -> str | None:
        """A second try at a precision may mend its accuracy, but not its speed.

        If the first could not be timed, the backend's other precision of 8 bits speaks for it.
        """
        timed = [t.report for t in self._of(maker) if t.recipe.quantized and t.report.speedup]
        alike = [report for report in timed if report.precision == recipe.precision] or timed
        lags = list(map(self._lag, alike))
        return lags[0] if recipe.precision in recipe.unless and lags and all(lags) else None

    def _lag(self, report: CandidateReport) -> str | None:
        """How it is too far behind this build's best. The original's time differs between races."""
        published = {r.label: r.speedup or 0.0 for r in self._selection.reports if r.published}
        near, needed = 1 - WORTH_ACCURACY, max([self._min_speedup, *published.values()])
        if report.rival in published and (times := report.over_rival or 0.0) < near:
            return f"{report.label} is {times:.2f} times as fast as {report.rival}"
        if (times := report.speedup or 0.0) < near * needed:
            against = f"the original, against {needed:.2f}"
            return f"{report.label} is {times:.2f} times as fast as {against}"
        return None

    def _of(self, maker: Maker) -> list[_Tried]:
        return [tried for tried in self._tried if tried.maker is maker]

    def _recipes(self) -> Iterator[tuple[Maker, Recipe]]:
        """Each backend's in its own order. Of their next ones, the cheapest comes first."""

        def of(maker: Maker) -> list[tuple[Maker, Recipe]]:
            recipes = self._makers[maker]
            return [(maker, r) for r in recipes if r.precision in (self._wanted or [r.precision])]

        return iter(heapq.merge(*map(of, self._makers), key=lambda pair: pair[1].cost))

    def _try(
        self, maker: Maker, recipe: Recipe, spent: Collection[int] = (), at: Padding | None = None
    ) -> _Tried:
        """The candidate, then `at` the best fixed shapes unless it is wrong or far behind."""
        label = f"{recipe.label}+{'pad' if at.axes else 'exact'}" if at else recipe.label
        selection, exam, better = self._selection, Exam(judged=set(spent)), None
        selection.stage(f"building {label}")
        try:
            route, folder = maker.make(recipe, label, at or maker.padding)
        except Exception as error:  # noqa: BLE001 - it ends only this candidate
            report, fast = selection.failed(label, recipe.precision, error), False
        else:
            report, fast = selection.enter(route, folder, maker.proved, exam)
            if not at and report.speedup is not None and report.verdict != "refuse":
                better = self._better_shapes(maker, route, folder, report.speedup)
            shutil.rmtree(folder)
        judged = exam.judged if report.verdict == "refuse" else spent
        # A fault at fixed shapes alone is none that sparing layers would mend.
        self._tried.append(
            tried := _Tried(maker, recipe, spent, judged, report, fast and not at, not at)
        )
        if better:
            return tried._replace(judged=self._try(maker, recipe, spent, better).judged)
        return tried

    def _better_shapes(
        self, maker: Maker, route: Route, folder: Path, speedup: float
    ) -> Padding | None:
        """If it is about its backend's best, and they would bring it near the best of any."""
        plain = (t.report for t in self._of(maker) if t.is_plain and t.report.verdict != "refuse")
        best = max((r.speedup or 0 for r in self._selection.reports if r.published), default=0)
        needed = [_WITHIN_REACH * best, *(_PROMISING * (report.speedup or 0) for report in plain)]
        if not speedup or speedup < max(needed):
            return None
        return maker.better_shapes(route, folder, _NEAR * best / speedup)

    def _missed(self) -> list[_Tried]:
        """The quantized candidates that were fast but wrong, the most promising first."""
        missed: dict[object, _Tried] = {}
        for tried in self._tried:
            recipe = tried.recipe
            ours = recipe.quantized and not recipe.reads_batches
            if ours and tried.fast and tried.report.verdict == "refuse":
                # One of each kind: its first recipe is its most accurate.
                missed.setdefault((tried.maker, recipe.precision, recipe.calibrated), tried)
        # With level channels the fewest layers need sparing, whichever was a shade faster.
        return sorted(
            missed.values(), key=lambda t: (not t.recipe.levelled, -(t.report.speedup or 0))
        )

    def _search(self) -> None:
        """Rescue a missed candidate by sparing some layers.

        Each variant is tried because the one before was refused, so it is gated on other rows.
        Else one would in the end pass by luck.
        """
        selection, deadline = self._selection, time.monotonic() + self._search_time
        for maker, recipe, _, spent, first, *_ in self._missed():
            rivals = [report.speedup or 0.0 for report in selection.reports if report.published]
            if time.monotonic() >= deadline or (first.speedup or 0) < 1.1 * max(rivals, default=0):
                continue
            selection.stage(f"finding the layers that {recipe.label} harms")
            rules = selection.samples.outputs.rules
            try:
                milder = self._source.milder(maker.backend, recipe, rules, self._search_time / 10)
            except (Conflict, StoreError, OSError):
                raise
            except Exception:
                log.exception("The layers could not be ranked.")
                return
            for variant in milder:
                maker.start(variant, len(milder))
            for variant in milder:
                *_, spent, report, fast, _ = self._try(maker, variant, spent)
                waits = report.verdict == "undecided" and report.rows < QUICK_ROWS // 2
                if report.verdict == "pass" or waits or not fast or time.monotonic() >= deadline:
                    break
