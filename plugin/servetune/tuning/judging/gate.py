"""Running a candidate against the original: on held-out rows, and at its profiles' corners."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from servetune.accuracy import neighbours
from servetune.accuracy.compare import distances
from servetune.accuracy.evidence import Evidence, Metric
from servetune.accuracy.rules import Answer
from servetune.accuracy.verdict import DECISIVE_ROWS, RULES, SAME, Verdict, judge
from servetune.backends.runner import Declined
from servetune.model.answers import load_metric, rows_first
from servetune.model.decisions import Decisions
from servetune.model.route import LoadedRoute
from servetune.settings import GateSettings
from servetune.store.manifests import Route
from servetune.traffic.drift import NOT_FINITE
from servetune.traffic.layout import Shapes, Sizes
from servetune.tuning.judging.sequences import add_sequences
from servetune.tuning.original.samples import Call, Samples
from servetune.tuning.shapes.proved import ProvedShapes

QUICK_ROWS = 256

_MOST_ROWS = 2 * DECISIVE_ROWS
_MOST_FAVOURED = 512
_LOOK_EVERY = 64
_CORNER_ROWS = 3
_SUSPECTS = 3
_MOST_SHAPES = 128
_ROUNDING = 1e-3  # standard deviations


@dataclass
class Exam:
    """What a candidate has been tested on so far."""

    evidence: Evidence = field(default_factory=Evidence)
    judged: set[int] = field(default_factory=set)
    worst: list[tuple[float, Shapes]] = field(default_factory=list)
    """Each call that had a row further from the original than any before, and how far."""
    saturation: Sequence[float] = ()
    margins: list[float] = field(default_factory=list)
    """The least of each typical call."""

    def note(self, shapes: Shapes) -> None:
        """After a call's rows have been added."""
        if not self.worst or self._furthest() > self.worst[-1][0]:
            self.worst.append((self._furthest(), shapes))

    def meter(self, saturation: np.ndarray) -> None:
        self.saturation = np.maximum(saturation, self.saturation or 0).tolist()

    def suspects(self) -> list[Shapes]:
        """A kernel may be wrong at one size only, and a mean over all rows would hide that."""
        tolerance = self.tolerance()
        return [shapes for distance, shapes in self.worst[-_SUSPECTS:] if distance > tolerance]

    def distance(self) -> float:
        return max((tally.mean for tally in self.evidence.distances()), default=0.0)

    def tolerance(self) -> float:
        """How far a few calls may be off before that means a fault, and not rounding."""
        return min(0.75, max(0.1, 10 * self.distance()))

    def is_within(self, distance: float) -> bool:
        return self._furthest() < distance

    def _furthest(self) -> float:
        return max((tally.worst for tally in self.evidence.distances()), default=0.0)

    def close_share(self) -> float:
        error = max(self.evidence.errors.values(), default=0.0)
        return sum(margin < error for margin in self.margins) / max(1, len(self.margins))


class Gate:
    def __init__(self, samples: Samples, settings: GateSettings, metric: Metric | None = None):
        self.samples, self.settings = samples, settings
        self._metric = metric or load_metric(settings)
        self._corner = functools.cache(self._calls_at)
        self._decisions = Decisions(samples.outputs)

    def examine(
        self, route: LoadedRoute, exam: Exam, enough: int = _MOST_ROWS, as_served: bool = False
    ) -> Verdict:
        """Add held-out rows that the exam has not seen: typical ones, and then the rare.

        Unless `as_served`, saturation is measured and turns no call away. Close calls are never
        turned away, so the limits hold also while their budget is spent.
        """
        route.meter = None if as_served else exam.meter
        try:
            self._recall_neighbours(route, exam)
            self._add_typical(route, exam, enough)
            if enough > QUICK_ROWS and self._judge(route, exam).outcome != "refuse":
                self._add_favoured(route, exam)
                if route.route.precision != "fp32":
                    verdict_now = functools.partial(self._judge, route, exam)
                    add_sequences(
                        self.samples, route, exam.evidence, exam.judged, verdict_now, as_served
                    )
        finally:
            route.meter = None
        verdict = self._judge(route, exam)
        if verdict.reason.startswith("the worst row") and exam.worst:
            return verdict._replace(reason=f"at shape {exam.worst[-1][1][0]}, {verdict.reason}")
        return verdict

    def examine_all(self, route: LoadedRoute, exam: Exam) -> Verdict:
        """Every held-out row, where the user has chosen them and no guard will follow."""
        others = Evidence()
        for call in self.samples.calls:
            if not self._add(route, exam, call, typical=True):  # It can still show a fault.
                self._compare(route, others, call, [0], typical=False)
        exam.evidence.fault = exam.evidence.fault or others.fault
        return self._judge(route, exam)

    def certified(self, route: Route, exam: Exam, verdict: Verdict) -> Route:
        """With all that the exam has found, which the guards go by."""
        apart = self.samples.rows_apart
        return route.but(
            gated=RULES,
            outputs=self.samples.outputs,
            tolerance=max(
                [exam.tolerance(), *(p.route.tolerance for p in route.parts if not p.path)]
            ),
            figures=verdict.figures,
            rows=exam.evidence.rows,
            saturation=tuple(exam.saturation),
            margin_errors=dict(exam.evidence.errors),
            distance=exam.distance() if exam.evidence.rows else 1.0,
            close_share=exam.close_share() if exam.margins else route.close_share,
            rows_apart=bool(apart and apart.mend(exam.evidence.errors)),
        )

    def _judge(self, route: LoadedRoute, exam: Exam) -> Verdict:
        """The original itself is not exact under autocast, nor in a GPU's TF32 convolutions."""
        samples = self.samples
        exact = samples.original.device.type == "cpu" and not samples.is_rough
        lossless = route.route.precision == "fp32" and (exact or exam.is_within(SAME))
        return judge(exam.evidence, self.settings, lossless=lossless)

    def _add_typical(self, route: LoadedRoute, exam: Exam, enough: int) -> None:
        """Until it is refused or they run out.

        After a pass, only shapes that it has not seen are added: soon if the answers are
        exact, else from `enough` rows on, or sooner where the original would have to be run.
        """
        evidence = exam.evidence
        verdict, looked = self._judge(route, exam), evidence.rows
        seen: set[Shapes] = set()
        typical = [call for call in self.samples.calls if call.typical]
        for call in sorted(typical, key=lambda call: not call.outputs):
            settled = evidence.rows >= (enough if call.outputs else min(enough, 2 * QUICK_ROWS))
            if verdict.outcome == "refuse" or evidence.fault:
                break
            exact = evidence.rows >= 2 * _LOOK_EVERY and exam.is_within(_ROUNDING)
            known = call.shapes in seen or len(seen) >= _MOST_SHAPES
            if verdict.outcome == "pass" and (settled or exact) and known:
                continue
            if evidence.rows >= _MOST_ROWS or (enough <= QUICK_ROWS and settled):
                break
            if self._add(route, exam, call, typical=True):
                seen.add(call.shapes)
            if evidence.rows - looked >= _LOOK_EVERY:
                verdict, looked = self._judge(route, exam), evidence.rows

    def _add_favoured(self, route: LoadedRoute, exam: Exam) -> None:
        """The rarest first."""
        calls = [call for call in self.samples.calls if call.entry.boost or not call.typical]
        rows = 0
        for call in sorted(calls, key=lambda call: -call.entry.boost):
            if rows >= _MOST_FAVOURED or exam.evidence.fault:
                break
            rows += self._add(route, exam, call, typical=False)

    def _add(self, route: LoadedRoute, exam: Exam, call: Call, typical: bool) -> int:
        """Returns the number of rows that were added."""
        calibrated = route.route.precision != "fp32"
        fresh = {
            key: row
            for row, key in enumerate(call.hashes)
            if key not in exam.judged and (self.samples.holds_out(key) or not calibrated)
        }
        found = self._compare(route, exam.evidence, call, list(fresh.values()), typical)
        if not found:
            return 0
        exam.judged.update(fresh)
        exam.note(call.shapes)
        if typical and self._decisions:
            fetched = self._decisions.fetch(call.inputs, [tensor.cpu() for tensor in found])
            margin = self._decisions.read(fetched).margin
            exam.margins += [margin] if math.isfinite(margin) else []
        return len(fresh)

    def _compare(
        self, route: LoadedRoute, evidence: Evidence, call: Call, rows: list[int], typical: bool
    ) -> Sequence[Tensor]:
        """The candidate's outputs; none if it, or the original, turns the call away."""
        samples = self.samples
        if not rows or not (expected := samples.reference(call)):
            return ()
        try:
            found = route(samples.on_device(call.inputs))
        except Declined as declined:
            if declined.args[0] == NOT_FINITE and _finite(expected):
                evidence.fault = "it gives NaN or infinity where the original does not"
            return ()
        original = samples.answer(call.inputs, expected)
        candidate = rows_first(found, samples.outputs.batched)
        evidence.add(
            samples.outputs.rules, original, candidate, rows, self._metric, typical=typical
        )
        return found

    def _recall_neighbours(self, route: LoadedRoute, exam: Exam) -> None:
        """No embedding is stored with an exam, so those of its earlier rows are made again."""
        wanted = any(rule.kind == "embedding" for rule in self.samples.outputs.rules)
        if not wanted or not exam.evidence.rows or exam.worst:
            return
        earlier, left = Evidence(), set(exam.judged)
        exam.evidence.share_pools(earlier)
        for call in self.samples.calls:
            if call.typical and earlier.rows < neighbours.MOST_ROWS:
                rows = {key: row for row, key in enumerate(call.hashes) if key in left}
                self._compare(route, earlier, call, list(rows.values()), typical=True)
                left.difference_update(rows)

    def _calls_at(self, proved: ProvedShapes, sizes: Sizes) -> list[tuple[list[Tensor], Answer]]:
        """Calls of these sizes with the original's answers: none where it rejects them."""
        calls = []
        for turn in range(_CORNER_ROWS):
            inputs = proved.example(sizes, turn)
            if not (outputs := proved.answer(inputs)) or not _finite(outputs):
                break
            calls.append((inputs, self.samples.answer(inputs, outputs)))
            if sum(len(original.outputs[0]) for _, original in calls) >= _CORNER_ROWS:
                break
        return calls

    def check_corners(self, route: LoadedRoute, proved: ProvedShapes, exam: Exam) -> str | None:
        """What is wrong at the least, usual or largest shape of a profile, or a suspect one."""
        outputs, envelope, tolerance = self.samples.outputs, route.route.envelope, exam.tolerance()
        corners = {proved.nearest(sizes, box.opt) for box in envelope.boxes for sizes in box}
        corners.update(route.route.padding.buckets if route.route.padding else ())
        corners.update(envelope.layout.points(dict.fromkeys(exam.suspects(), 1)))
        for corner in sorted(corners):
            found = []
            for inputs, original in self._corner(proved, corner):
                try:
                    candidate = rows_first(route(self.samples.on_device(inputs)), outputs.batched)
                except Declined as declined:
                    if declined.args[0] == NOT_FINITE:
                        found.append(float("inf"))
                    continue
                found.append(max(distances(outputs.rules, original, candidate)))
            if found and (distance := statistics.median_low(found)) > tolerance:
                return (
                    f"at shape {envelope.layout.shapes(corner)[0]} its answers are "
                    f"{distance:.2g} standard deviations from the original's, past {tolerance:.2g}"
                )
        return None


def _finite(outputs: Sequence[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in outputs)
