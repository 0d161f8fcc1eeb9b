"""Shadow checks: a share of an engine's calls is replayed on the original, within a budget."""

from __future__ import annotations

import time
from collections.abc import Sequence

from servetune.accuracy.evidence import Evidence
from servetune.accuracy.verdict import DECISIVE_ROWS, RULES, judge
from servetune.model.answers import answer, load_metric, rows_first
from servetune.model.structure import structure_id
from servetune.serving.signature_state import Capture, Live, SignatureState
from servetune.settings import Settings
from servetune.store.manifests import Ban

_ERRORS = 5  # within a minute, to withdraw an engine
_SAVED_UP = 10.0  # seconds' worth of budget that may be spent at once
_UNMEASURED_ERROR = 1.0  # logits, for an engine whose gate did not measure it
_SHORT_RUN = 100  # rows; so that months of good answers cannot hide a change for the worse


class _Case:
    """The evidence on one adopted route: over a long run of rows, and over a short one."""

    def __init__(self, state: SignatureState, live: Live) -> None:
        self.live = live
        self.runs = {2 * DECISIVE_ROWS: Evidence(), _SHORT_RUN: Evidence()}
        self.errors = time.monotonic(), state.engine_errors


class Shadow:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._metric = load_metric(settings.gate)
        self._cases: dict[str, _Case] = {}
        self._credit, self._credited = 0.0, time.monotonic()
        self.rows = 0
        self.figures: dict[str, float] = {}

    def step(self, states: Sequence[SignatureState]) -> Ban | None:
        """Replay what the budget allows. Returns the ban that an engine has earned, if any."""
        budget, now = self._settings.shadow_budget, time.monotonic()
        self._credit = min(self._credit + (now - self._credited) * budget, _SAVED_UP * budget)
        self._credited = now
        for state in states:
            live = state.live
            if live is None:
                self._cases.pop(state.id, None)
                state.shadows.clear()
                continue
            case = self._cases.get(state.id)
            if case is None or case.live is not live:
                case = self._cases[state.id] = _Case(state, live)
            reason = erring = self._erring(state, case)
            while state.shadows and self._credit > 0 and not reason:
                answered_by, captured = state.shadows.popleft()
                if answered_by is live:
                    started = time.monotonic()
                    reason = self._check(state, case, captured)
                    self._credit -= time.monotonic() - started
            state.shadow_share = self._settings.shadow_share if self._credit > 0 else 0.0
            if reason:
                route = live.loaded.route
                return Ban(
                    engine=live.engine,
                    kind="withdrawn",
                    reason=reason,
                    time=time.time(),
                    # Errors may pass, so the same engine gets another chance, after a pause.
                    artifacts=() if erring else route.artifacts,
                    faulty={state.id: route.id},
                )
        return None

    def _erring(self, state: SignatureState, case: _Case) -> str | None:
        since, before = case.errors
        errors = state.engine_errors
        if errors - before >= _ERRORS:
            return f"it raised {errors - before} errors within a minute."
        if time.monotonic() - since > 60:
            case.errors = time.monotonic(), errors
        return None

    def _check(self, state: SignatureState, case: _Case, captured: Capture) -> str | None:
        route = case.live.loaded.route
        expected, errors = route.outputs, route.margin_errors
        if route.gated < RULES:
            errors = {rule.name: _UNMEASURED_ERROR for rule in expected.rules}
        captured.wait()
        epoch = state.watch.epoch
        if state.watch.check():
            return None

        def was_steady() -> bool:
            """A request may steer the module meanwhile, and then it is another model's answer."""
            return state.watch.check() is None and state.watch.epoch == epoch

        try:
            result, outputs = state.replay(captured.inputs)
        except (IndexError, ValueError, AssertionError) as error:
            rejects = f"it answered a call that the original rejects with {type(error).__name__}."
            return rejects if was_steady() else None
        if not was_steady():
            return None
        if structure_id(result) != expected.structure:
            return "the original's result has another structure than the engine's."
        original = answer(captured.inputs, outputs, expected.batched, expected.mask)
        candidate = rows_first(captured.outputs, expected.batched)
        self.rows += len(candidate[0])
        for length, evidence in case.runs.items():
            evidence.add(
                expected.rules,
                original,
                candidate,
                metric=self._metric,
                typical=captured.weight == 1,
                expected=errors,
            )
            verdict = judge(evidence, self._settings.gate, serving=True)
            if verdict.outcome == "refuse":
                return f"shadow checks found that {verdict.reason}."
            if length > _SHORT_RUN:
                self.figures = verdict.figures
            if evidence.rows >= length:
                case.runs[length] = Evidence()
        return None
