"""A baked engine that was gated elsewhere serves only once it has passed on this worker's calls."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

from torch import Tensor

from servetune import backends
from servetune.accuracy.evidence import Evidence
from servetune.accuracy.verdict import DECISIVE_ROWS, RULES, Verdict, judge
from servetune.backends.runner import Declined
from servetune.errors import ServeTuneError, one_line
from servetune.model.answers import answer, load_metric, rows_first
from servetune.model.structure import structure_id
from servetune.serving.adopter import load
from servetune.serving.faults import log
from servetune.serving.interception import Interception
from servetune.serving.signature_state import WITNESSED_CALLS, Capture, SignatureState
from servetune.serving.target import Target
from servetune.store.manifests import Current, Route
from servetune.traffic.drift import NOT_FINITE

_FEWEST_ROWS = 64
_AS_ACCURATE = 1.5  # times the distance that its gate found
_ROUNDING = 1e-3
_STEP_SECONDS = 0.1
_RACED_CALLS, _ROUNDS = 6, 3


class Probation:
    """One thread calls `step`. Any may read `note` and `is_open`."""

    def __init__(self, worker: Interception, target: Target) -> None:
        self._worker, self._target = worker, target
        self._trials: dict[SignatureState, _Trial] = {}
        self._refused: dict[str, str] = {}
        """Why, by signature."""
        self._logged = self.note = ""
        self.is_open = False

    def step(self, current: Current, states: Sequence[SignatureState]) -> Route | None:
        """A route that has just passed, to be published. `current` says which are not needed."""
        stranger = self._target.stranger
        if stranger is None:
            return None
        served = self._target.seen(current)
        wanted = {
            key: route
            for key, route in stranger.routes.items()
            if not (current.pin or served.route(key) or any(b.concerns(key) for b in current.bans))
        }
        obstacle = stranger.obstacle or next(
            (self._refused[key] for key in wanted if key in self._refused), None
        )
        tried = set() if stranger.obstacle else wanted.keys() - self._refused.keys()
        self.close(but=[state for state in states if state.id in tried])
        self.is_open = bool(tried) and not obstacle
        said = f"The baked engine {stranger.difference}. "
        said += f"It does not serve: {obstacle}" if obstacle else "It is checked on live calls."
        if wanted and said != self._logged:
            log.warning("servetune: %s: %s", self._worker.host.name, said)
            self._logged = said
        self.note = said if wanted else ""
        steady = (s for s in states if s.id in tried and s.watch.check() is None)
        return next(filter(None, (self._judge(state, wanted[state.id]) for state in steady)), None)

    def _judge(self, state: SignatureState, route: Route) -> Route | None:
        try:
            if state not in self._trials:
                self._trials[state] = _Trial(self._worker, self._target, state, route)
            return self._trials[state].step()
        except Exception as error:  # noqa: BLE001 - another runtime may refuse it in any way
            again = "Bake it again here, with 'servetune try --bake'."
            self._refused[state.id] = f"{one_line(error).rstrip('.')}. {again}"
            return None

    def close(self, but: Sequence[SignatureState] = ()) -> None:
        for state in [state for state in self._trials if state not in but]:
            state.witnessed = None
            self._trials.pop(state).loaded.close()


class _Trial:
    """One route. Whatever it raises is the reason why the route must not serve."""

    def __init__(
        self, worker: Interception, target: Target, state: SignatureState, route: Route
    ) -> None:
        assert target.stranger is not None
        self._state, self._settings, self._same_gate = state, worker.settings, target.stranger.gated
        releases = [backends.get(each.backend).release() for each in route.whole]
        for each, release in zip(route.whole, releases):
            if not Current().can_run(each.but(release=release), target.hardware):
                raise ServeTuneError(f"servetune.backends leaves out {each.backend}")
            if self._settings.precisions and each.precision not in self._settings.precisions:
                raise ServeTuneError(f"servetune.precisions leaves out {each.precision}")
        route = route.but(release=", ".join(releases))
        if route.gated < RULES:
            raise ServeTuneError("it was gated under an earlier release's rules")
        self.loaded = load(route, worker, target, "the baked engine")
        self._evidence, self._metric = Evidence(), load_metric(worker.settings.gate)
        self._times: list[tuple[float, float]] = []
        self._declined = 0
        state.witnessed = self._calls = deque(list(state.probes), WITNESSED_CALLS)

    def step(self) -> Route | None:
        if not self._calls:
            return None
        until = time.monotonic() + _STEP_SECONDS
        while self._calls and time.monotonic() < until:
            self._add(self._calls.popleft())
        verdict, route = self._verdict(), self.loaded.route
        if verdict.outcome == "refuse":
            raise ServeTuneError(verdict.reason)
        if verdict.outcome == "undecided" or len(self._times) < _RACED_CALLS:
            return None
        original_ms, engine_ms = map(statistics.fmean, zip(*self._times))
        if original_ms < (needed := self._settings.min_speedup) * engine_ms:
            times = f"{original_ms / engine_ms:.2f} times as fast as the original"
            raise ServeTuneError(f"here it is only {times}, where {needed:g} is needed")
        errors = route.margin_errors | {
            reading: max(error, route.margin_errors.get(reading, 0.0))
            for reading, error in self._evidence.errors.items()
        }
        if original_ms < route.speedup * engine_ms:  # among requests, the slower one loses more
            route = route.but(original_ms=original_ms, engine_ms=engine_ms)
        return route.but(margin_errors=errors)

    def _add(self, call: Capture) -> None:
        expected = self.loaded.route.outputs
        if structure_id(call.result or ()) != expected.structure:
            raise ServeTuneError("the module returns another structure in this worker")
        try:
            found = self.loaded(call.inputs)
        except Declined as declined:
            if declined.args[0] == NOT_FINITE and all(t.isfinite().all() for t in call.outputs):
                raise ServeTuneError(
                    "it gives NaN or infinity, and the original does not"
                ) from None
            self._declined += 1
            if self._declined > DECISIVE_ROWS > 10 * self._evidence.rows:
                raise ServeTuneError(f"its guards take too few calls ({declined})") from None
            return
        original = answer(call.inputs, call.outputs, expected.batched, expected.mask)
        candidate = rows_first(found, expected.batched)
        self._evidence.add(expected.rules, original, candidate, metric=self._metric)
        if len(self._times) < _RACED_CALLS:
            with contextlib.suppress(Declined):
                self._times.append(_race(call.inputs, self._state.replay, self.loaded))

    def _verdict(self) -> Verdict:
        """It has passed this very gate before, so it is enough to be as accurate as it was then."""
        evidence, route, gate = self._evidence, self.loaded.route, self._settings.gate
        lossless = route.precision == "fp32" and not route.signature.autocast
        verdict = judge(evidence, gate, lossless=lossless)
        if verdict.outcome == "refuse":
            return verdict
        if evidence.rows < _FEWEST_ROWS:
            return verdict._replace(outcome="undecided")
        distance = max((tally.mean for tally in evidence.distances()), default=float("inf"))
        as_accurate = distance <= max(_AS_ACCURATE * route.distance, _ROUNDING)
        if self._same_gate and as_accurate:
            return verdict._replace(outcome="pass")
        kept = route.figures.get("same_sequences")
        if kept is not None and not (as_accurate and kept >= gate.min_same_sequences):
            reason = "only a build can show that it keeps enough greedy outputs here"
            return verdict._replace(outcome="refuse", reason=reason)
        if verdict.outcome == "undecided" and evidence.rows >= 2 * DECISIVE_ROWS:
            return verdict._replace(outcome="refuse")
        return verdict


def _race(
    inputs: Sequence[Tensor],
    original: Callable[[Sequence[Tensor]], object],
    engine: Callable[[Sequence[Tensor]], object],
) -> tuple[float, float]:
    """The least milliseconds of each, since requests go on meanwhile and only ever add time."""

    def timed(run: Callable[[Sequence[Tensor]], object]) -> float:
        started = time.perf_counter()
        run(inputs)
        return 1e3 * (time.perf_counter() - started)

    slower, faster = zip(*((timed(original), timed(engine)) for _ in range(_ROUNDS)))
    return min(slower), min(faster)
