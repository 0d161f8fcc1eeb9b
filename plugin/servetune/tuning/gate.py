"""Running a candidate against the original: on held-out rows, and at its profiles' corners."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from servetune.accuracy.compare import distances
from servetune.accuracy.evidence import Evidence, Tally
from servetune.accuracy.rules import Answer
from servetune.accuracy.verdict import DECISIVE_ROWS, Verdict, judge
from servetune.backends.runner import Declined
from servetune.model.answers import load_metric, rows_first
from servetune.model.route import LoadedRoute
from servetune.settings import GateSettings
from servetune.traffic.drift import NOT_FINITE
from servetune.traffic.layout import Shapes, Sizes
from servetune.traffic.rows import is_held_out
from servetune.tuning.reach import Reach
from servetune.tuning.study import Study

QUICK_ROWS = 256

_MOST_ROWS = 2 * DECISIVE_ROWS
_LOOK_EVERY = 64
_CORNER_ROWS = 3
_SUSPECTS = 3
_MOST_SHAPES = 128
_ROUNDING = 1e-3  # spreads


@dataclass
class Exam:
    """What a candidate has been tested on so far."""

    evidence: Evidence = field(default_factory=Evidence)
    judged: set[int] = field(default_factory=set)
    worst: list[tuple[float, Shapes]] = field(default_factory=list)
    """Each call that had a row further from the original than any before, and how far."""

    def note(self, shapes: Shapes) -> None:
        """After a call's rows have been added."""
        distance = max((tally.worst for tally in self._distances()), default=0.0)
        if not self.worst or distance > self.worst[-1][0]:
            self.worst.append((distance, shapes))

    def suspects(self) -> list[Shapes]:
        """A kernel may be wrong at one size only, and a mean over all rows would hide that."""
        tolerance = self.tolerance()
        return [shapes for distance, shapes in self.worst[-_SUSPECTS:] if distance > tolerance]

    def _distances(self) -> list[Tally]:
        tallies = self.evidence.tallies.values()
        return [t for by in tallies for k, t in by.items() if k in ("distance", "unequal")]

    def tolerance(self) -> float:
        """How far a few calls may be off before that means a fault, and not rounding."""
        return min(0.75, max(0.1, 10 * max((t.mean for t in self._distances()), default=0.0)))

    def exact(self) -> bool:
        """Whether no row differs by more than the rounding of FP32."""
        return all(tally.worst < _ROUNDING for tally in self._distances())


class Gate:
    def __init__(self, study: Study, settings: GateSettings) -> None:
        self._study, self._settings = study, settings
        self._metric = load_metric(settings)
        self._corners: dict[Sizes, list[tuple[Sequence[Tensor], Answer]]] = {}

    def examine(self, route: LoadedRoute, exam: Exam, enough: int = _MOST_ROWS) -> Verdict:
        """Add held-out rows that the exam has not seen, until it is refused or they run out.

        After a pass, only shapes that it has not seen are added: at once if the answers are
        exact, else from `enough` rows on, or sooner where the original would have to be run.
        """
        study, evidence = self._study, exam.evidence
        verdict, looked = judge(evidence, self._settings), evidence.rows
        seen: set[Shapes] = set()
        for call in sorted(study.calls, key=lambda call: not call.outputs):
            settled = evidence.rows >= (enough if call.outputs else min(enough, 2 * QUICK_ROWS))
            if verdict.outcome == "refuse":
                break
            known = call.shapes in seen or len(seen) >= _MOST_SHAPES
            if verdict.outcome == "pass" and (settled or exam.exact()) and known:
                continue
            if evidence.rows >= _MOST_ROWS or (enough <= QUICK_ROWS and settled):
                break
            fresh = {key: row for row, key in enumerate(call.hashes) if is_held_out(key)}
            rows = [row for key, row in fresh.items() if key not in exam.judged]
            if not rows:
                continue
            try:
                found = route(study.on_device(call.inputs))
            except Declined as declined:
                if declined.args[0] == NOT_FINITE and _finite(study.reference(call)):
                    evidence.fault = "it gives NaN or infinity where the original does not"
                    break
                continue
            if expected := study.reference(call):
                original = study.answer(call.inputs, expected)
                candidate = rows_first(found, study.outputs.batched)
                evidence.add(study.outputs.rules, original, candidate, rows, self._metric)
                exam.judged.update(fresh)
                exam.note(call.shapes)
                seen.add(call.shapes)
            if evidence.rows - looked >= _LOOK_EVERY or evidence.fault:
                verdict, looked = judge(evidence, self._settings), evidence.rows
        return judge(evidence, self._settings)

    def corners(
        self, reach: Reach, sizes: Iterable[Sizes]
    ) -> Iterable[tuple[Sizes, list[tuple[Sequence[Tensor], Answer]]]]:
        """Calls of these sizes with the original's answers: none where it rejects them."""
        for corner in sizes:
            if corner not in self._corners:
                calls = self._corners[corner] = []
                for turn in range(_CORNER_ROWS):
                    inputs = reach.example(corner, turn)
                    outputs = reach.answer(inputs)
                    if not outputs or not _finite(outputs):
                        break
                    calls.append((inputs, self._study.answer(inputs, outputs)))
                    if sum(len(original.outputs[0]) for _, original in calls) >= _CORNER_ROWS:
                        break
            yield corner, self._corners[corner]

    def check_corners(self, route: LoadedRoute, reach: Reach, exam: Exam) -> str | None:
        """What is wrong at the least, usual or largest shape of a profile, or a suspect one."""
        outputs, envelope, tolerance = self._study.outputs, route.route.envelope, exam.tolerance()
        corners = {reach.nearest(sizes, box.opt) for box in envelope.boxes for sizes in box}
        corners.update(route.route.padding.buckets if route.route.padding else ())
        corners.update(envelope.layout.points(dict.fromkeys(exam.suspects(), 1)))
        for corner, calls in self.corners(reach, sorted(corners)):
            found = []
            for inputs, original in calls:
                try:
                    candidate = rows_first(route(self._study.on_device(inputs)), outputs.batched)
                except Declined as declined:
                    if declined.args[0] == NOT_FINITE:
                        found.append(float("inf"))
                    continue
                found.append(max(distances(outputs.rules, original, candidate)))
            if found and (distance := statistics.median_low(found)) > tolerance:
                return (
                    f"at shape {envelope.layout.shapes(corner)[0]} its answers are "
                    f"{distance:.2g} spreads from the original's, past {tolerance:.2g}"
                )
        return None


def _finite(outputs: Sequence[Tensor]) -> bool:
    return bool(outputs) and all(tensor.isfinite().all() for tensor in outputs)
