"""Follows `current`: loads, warms and spot-checks an engine, swaps it in, frees the old one."""

from __future__ import annotations

import contextlib
import statistics
import time
import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from servetune.accuracy.compare import distances
from servetune.backends.runner import Declined
from servetune.errors import Damaged, ServeTuneError, one_line
from servetune.model.answers import answer, rows_first
from servetune.model.memory import release_memory, require_memory
from servetune.model.route import LoadedRoute
from servetune.model.structure import Node, structure_id
from servetune.policy import back_off
from servetune.serving.faults import log
from servetune.serving.signature_state import Live, SignatureState
from servetune.serving.target import Target
from servetune.settings import Settings
from servetune.store.manifests import Ban, Current, Engine
from servetune.store.samples import decode_sample
from servetune.store.store import ModelStore

_FIRST_RETRY = 5.0
_LONGEST_RETRY = 3600.0
_PROBES = 5
_FORCED_MISSES = 64


class Probe(NamedTuple):
    inputs: Sequence[Tensor]
    result: Node
    outputs: Sequence[Tensor]


class Adopter:
    """One thread calls it. Requests see only the assignment to `SignatureState.live`."""

    def __init__(
        self,
        model: ModelStore,
        target: Target,
        device: torch.device,
        settings: Settings,
        threads: int,
    ) -> None:
        self._model, self._target, self._device, self._settings = model, target, device, settings
        self._threads = threads
        self.engine: Engine | None = None
        self.reloads = self.followed = 0
        self.problem: str | None = None
        self._loaded: dict[str, LoadedRoute] = {}
        """By signature. One that no spot check has passed yet waits here for its first call."""
        self._replayed_for: weakref.WeakSet[LoadedRoute] = weakref.WeakSet()
        self._failed: tuple[object, int, float] = None, 0, 0.0

    def follow(self, current: Current, states: Sequence[SignatureState]) -> None:
        wanted = current.serving(self._settings.mode)
        if wanted is None or (self.engine and current.banned(self.engine.id)):
            self.drop(states, but={route.id for route in wanted.routes} if wanted else ())
        key = wanted and wanted.id, current.reloads
        if wanted is None:
            self.reloads, self.problem = current.reloads, None
        elif (wanted, current.reloads) == (self.engine, self.reloads) and self._all_live(states):
            self.problem = None
        elif key != self._failed[0] or time.monotonic() >= self._failed[2]:
            try:
                self._adopt(wanted, states, afresh=current.reloads != self.reloads)
            except Exception as error:
                tries = self._failed[1] + 1 if key == self._failed[0] else 1
                pause = back_off(_FIRST_RETRY, tries, _LONGEST_RETRY)
                self._failed = key, tries, time.monotonic() + pause
                self.problem = f"Engine {wanted.id} was not adopted: {one_line(error)}"
                if isinstance(error, Damaged):
                    self._target.store.ban(
                        Ban(engine=wanted.id, kind="damaged", reason=str(error), time=time.time())
                    )
                raise
            self.reloads, self.problem, self._failed = current.reloads, None, (None, 0, 0.0)
        self.followed = current.number

    def _all_live(self, states: Sequence[SignatureState]) -> bool:
        return all(state.live or state.id not in self._loaded for state in states)

    def _adopt(self, engine: Engine, states: Sequence[SignatureState], afresh: bool) -> None:
        reusable = {} if afresh else {old.route.id: old for old in self._loaded.values()}
        loaded: dict[str, LoadedRoute] = {}
        try:
            for route in engine.routes:
                key = route.signature.id
                if route.id in reusable:
                    loaded[key] = reusable[route.id]
                    loaded[key].take(route)
                    continue
                require_memory(self._device, 2 * route.artifact.size, "a second engine")
                folder = self._target.fetch(route.artifact)
                memory = self._settings.engine_memory
                loaded[key] = LoadedRoute(route, folder, self._device, self._threads, memory)
                loaded[key].warm()
            swaps = [(state, self._live(state, engine, loaded.get(state.id))) for state in states]
        except BaseException:
            _close(set(loaded.values()) - set(self._loaded.values()))
            raise
        for state, live in swaps:
            state.forced_misses = _FORCED_MISSES
            state.live = live
            state.decisions = live.loaded.decisions if live else state.decisions
        if self.engine is None or self.engine.id != engine.id or afresh:
            log.info("servetune: adopted engine %s (%s)", engine.id, engine.routes[0].label)
        old, self._loaded, self.engine = self._loaded, loaded, engine
        _close(set(old.values()) - set(loaded.values()))

    def drop(self, states: Sequence[SignatureState], but: Collection[str] = ()) -> None:
        """Go back to the original, except for the routes with these ids."""
        old = self._loaded
        self._loaded = {key: one for key, one in old.items() if one.route.id in but}
        for state in states:
            if state.id not in self._loaded:
                state.live = None
        self.engine = None
        _close(set(old.values()) - set(self._loaded.values()))

    def maintain(self) -> bool:
        return any(loaded.runner.maintain() for loaded in self._loaded.values())

    def _live(
        self, state: SignatureState, engine: Engine, loaded: LoadedRoute | None
    ) -> Live | None:
        """None until there is an answer of this worker's own to check the route against."""
        if loaded is None:
            return None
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
        traffic = self._model.traffic(state.id)
        stored = []
        with contextlib.suppress(OSError):
            for entry in sorted(traffic.entries(), key=lambda entry: -entry.time)[:_PROBES]:
                with contextlib.suppress(Damaged):
                    stored.append(decode_sample(traffic.sample(entry) or b"").inputs)
        calls = [[tensor.to(self._device) for tensor in inputs] for inputs in stored]
        return [Probe(inputs, *state.replay(inputs)) for inputs in calls]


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
