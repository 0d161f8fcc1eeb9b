"""Follows `current`: loads, warms and spot-checks an engine, swaps it in, frees the old one."""

from __future__ import annotations

import contextlib
import statistics
import time
import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from servetune import backends
from servetune.accuracy.compare import distances
from servetune.backends.runner import Declined
from servetune.errors import Damaged, ServeTuneError, one_line
from servetune.model.answers import answer, rows_first
from servetune.model.discovery import weights
from servetune.model.memory import release_memory, require_memory
from servetune.model.route import LoadedRoute
from servetune.model.structure import Node, structure_id
from servetune.policy import back_off
from servetune.serving.faults import log
from servetune.serving.interception import Interception
from servetune.serving.signature_state import Live, SignatureState
from servetune.serving.target import Target
from servetune.store.manifests import Ban, Current, Engine, Route
from servetune.store.samples import decode_sample

_FIRST_RETRY = 5.0
_LONGEST_RETRY = 3600.0
_PROBES = 5
_FORCED_MISSES = 64


class Probe(NamedTuple):
    inputs: Sequence[Tensor]
    result: Node
    outputs: Sequence[Tensor]


class _Failure(NamedTuple):
    tries: int
    retry_at: float
    reason: str


class Adopter:
    """One thread calls it. Requests see only the assignment to `SignatureState.live`."""

    def __init__(self, worker: Interception, target: Target) -> None:
        self._worker, self._target = worker, target
        self.engine: Engine | None = None
        self.reloads = self.followed = 0
        self.problem: str | None = None
        self._loaded: dict[str, LoadedRoute] = {}
        """By signature. One that no spot check has passed yet waits here for its first call."""
        self._replayed_for: weakref.WeakSet[LoadedRoute] = weakref.WeakSet()
        self._asked = 0
        self._stale: weakref.WeakSet[LoadedRoute] = weakref.WeakSet()
        """Loaded before the latest reload was asked for."""
        self._failed: dict[str, _Failure] = {}

    def follow(self, current: Current, states: Sequence[SignatureState]) -> None:
        """A route that fails leaves its signature as it was, and keeps no other from serving."""
        wanted = self._target.seen(current).serving(self._worker.settings.mode)
        if current.reloads != self._asked:
            self._asked, self._failed = current.reloads, {}
            self._stale.update(self._loaded.values())
        routes = wanted.routes if wanted else ()
        lives = (state.live for state in states if state.live)
        leaving = [live.engine for live in lives if live.loaded.route not in routes]
        leaving += [self.engine.id] if self.engine else []
        if wanted is None or any(map(current.banned, leaving)):
            self.drop(states, but={route.id for route in routes})
        waiting = any(state.id in self._loaded and not state.live for state in states)
        try:
            if wanted is None:
                self.reloads, self.problem, self._failed = current.reloads, None, {}
            elif (wanted, self._asked) != (self.engine, self.reloads) or waiting or self._failed:
                self._adopt(wanted, states)
        finally:
            self.followed = current.number

    def _adopt(self, engine: Engine, states: Sequence[SignatureState]) -> None:
        by_id, errors = {state.id: state for state in states}, []
        earlier, self._failed = self._failed, {}
        for route in engine.routes:
            failure = earlier.get(route.id)
            if failure and time.monotonic() < failure.retry_at:
                self._failed[route.id] = failure
                continue
            try:
                self._swap(engine, route, by_id.get(route.signature.id))
            except Exception as error:  # noqa: BLE001 - raised once the others have had their turn
                tries = failure.tries + 1 if failure else 1
                retry_at = time.monotonic() + back_off(_FIRST_RETRY, tries, _LONGEST_RETRY)
                self._failed[route.id] = _Failure(tries, retry_at, one_line(error))
                errors.append((route, error))
        subject = f"Engine {engine.id}"
        if len(self._failed) < len(engine.routes):
            subject = f"A route of engine {engine.id}"
            self._keep({route.signature.id for route in engine.routes}, states)
            stale = any(loaded in self._stale for loaded in self._loaded.values())
            reloads = self.reloads if stale else self._asked
            if (engine.id, reloads) != (self.engine and self.engine.id, self.reloads):
                log.info("servetune: adopted engine %s (%s)", engine.id, engine.routes[0].label)
                for state in states:
                    state.forced_misses = _FORCED_MISSES
            self.engine, self.reloads = engine, reloads
        problems = (f"{subject} was not adopted: {f.reason}" for f in self._failed.values())
        self.problem = next(problems, None)
        store = self._target.store
        for route, fault in errors:
            # A ban in a store that lacks the engine would leave none of its routes.
            if isinstance(fault, Damaged) and (store.current() or Current()).engine(engine.id):
                ban = Ban(engine=engine.id, kind="damaged", reason=str(fault), time=time.time())
                store.ban(ban.but(faulty={route.signature.id: route.id}))
        if errors:
            raise errors[0][1]

    def _swap(self, engine: Engine, route: Route, state: SignatureState | None) -> None:
        old = loaded = self._loaded.get(route.signature.id)
        if loaded is None or loaded.route.id != route.id or loaded in self._stale:
            loaded = load(route, self._worker, self._target, "a second engine")
        elif loaded.route != route:
            loaded.take(route)
        try:
            if loaded is not old:
                loaded.warm()
            live = self._live(state, engine, loaded) if state else None
        except BaseException:
            _close({loaded} - {old})
            raise
        if state:
            if live is None or live != state.live:
                state.forced_misses, state.live = _FORCED_MISSES, live
            state.decisions = loaded.decisions if live else state.decisions
        self._loaded[route.signature.id] = loaded
        _close({old} - {loaded} if old else set())

    def drop(self, states: Sequence[SignatureState], but: Collection[str] = ()) -> None:
        """Go back to the original, except for the routes with these ids."""
        self._keep({key for key, one in self._loaded.items() if one.route.id in but}, states)
        self.engine = None

    def _keep(self, signatures: Collection[str], states: Sequence[SignatureState]) -> None:
        for state in states:
            if state.id not in signatures:
                state.live = None
        _close({self._loaded.pop(key) for key in list(self._loaded) if key not in signatures})

    def maintain(self) -> bool:
        return any(loaded.runner.maintain() for loaded in self._loaded.values())

    def _live(self, state: SignatureState, engine: Engine, loaded: LoadedRoute) -> Live | None:
        """None until there is an answer of this worker's own to check the route against."""
        if state.live and state.live.loaded is loaded:
            return state.live._replace(engine=engine.id)
        recent = [Probe(c.inputs, c.result or (), c.outputs) for c in list(state.probes)]
        result = _spot_check(loaded, recent)
        if result is None and (state.live or not recent) and loaded not in self._replayed_for:
            self._replayed_for.add(loaded)
            result = _spot_check(loaded, self._replayed(state))
        if result is None and recent and state.fallbacks:
            state.probes.clear()  # all were turned away: have the next calls recorded instead
        return None if result is None else Live(engine.id, loaded, result)

    def _replayed(self, state: SignatureState) -> list[Probe]:
        """The original's answers, here and now, to stored samples."""
        traffic = self._worker.model.traffic(state.id)
        stored = []
        with contextlib.suppress(OSError):
            for entry in sorted(traffic.entries(), key=lambda entry: -entry.time)[:_PROBES]:
                with contextlib.suppress(Damaged):
                    stored.append(decode_sample(traffic.sample(entry) or b"").inputs)
        calls = [[tensor.to(self._worker.device) for tensor in inputs] for inputs in stored]
        return [Probe(inputs, *state.replay(inputs)) for inputs in calls]


def load(route: Route, worker: Interception, target: Target, what: str) -> LoadedRoute:
    """`what` names it in the error, if memory is short."""
    found = {i.path: (i.module, i.watch) for i in worker.interceptors}
    root, watch = found.get(route.signature.module, (None, None))
    copies = any(backends.get(each.backend).needs == "module" for each in route.whole)
    copied = weights(root) if root is not None and copies else []
    require_memory(worker.device, 2 * route.artifact.size + sum(w.nbytes for w in copied), what)
    folder, memory = target.fetch(route.artifact), worker.settings.engine_memory
    return LoadedRoute(route, folder, worker.device, worker.threads, memory, root, watch=watch)


def _spot_check(loaded: LoadedRoute, probes: Sequence[Probe]) -> Node | None:
    """The structure of the result if the route answers as the original did; None if untested."""
    route, outputs = loaded.route, loaded.route.outputs
    found = []
    for probe in probes:
        try:
            candidate = rows_first(loaded(probe.inputs), outputs.batched)
        except Declined:
            continue
        if structure_id(probe.result) != outputs.structure:
            raise ServeTuneError("the module returns another structure in this worker.")
        original = answer(probe.inputs, probe.outputs, outputs.batched, outputs.mask)
        found.append((max(distances(outputs.rules, original, candidate)), probe.result))
    if not found:
        return None
    distance = statistics.median_low(distance for distance, _ in found)
    if distance > route.tolerance:
        raise ServeTuneError(
            f"its answers are {distance:.2g} standard deviations from this worker's own, "
            f"where the spot check allows {route.tolerance:.2g}."
        )
    return found[0][1]


def _close(routes: set[LoadedRoute]) -> None:
    for route in routes:
        route.close()
    if routes:
        release_memory()
