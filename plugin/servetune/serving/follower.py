"""Keeps a worker on the engine that the store names, for as long as its shadow checks pass."""

from __future__ import annotations

import time

import torch

from servetune.errors import StoreError
from servetune.serving.adopter import Adopter
from servetune.serving.faults import log
from servetune.serving.interception import Interception
from servetune.serving.probation import Probation
from servetune.serving.shadow import Shadow
from servetune.serving.target import Target
from servetune.store.manifests import ORIGINAL, Ban, Current, Route
from servetune.store.records import Heartbeat


class Follower:
    def __init__(self, worker: Interception, target: Target) -> None:
        self._worker, self._target, self._shadow = worker, target, Shadow(worker.settings)
        self.adopter = Adopter(worker, target)
        self.probation = Probation(worker, target)
        self.current: Current | None = None
        self.purges: int | None = None
        """Those that this worker has carried out, or that were before its time."""
        self._lost = False
        """Whether the store has forgotten the engines that it had."""
        self._own_ban: Ban | None = None

    def step(self) -> None:
        worker = self._worker
        with worker.board.faults.border("reading the store"):
            worker.model.store.documents.check()
            self._read()
        with torch.no_grad(), torch.cuda.device(worker.device if worker.board.on_gpu else -1):
            self._act()

    def _read(self) -> None:
        """A missing or unreadable `current` changes nothing, nor does one that starts afresh."""
        store = self._target.store
        if self._own_ban:
            store.ban(self._own_ban)
            self._own_ban = None
        known, found = self.current, store.current()
        if found is None and known and known.pin == ORIGINAL:
            found = store.change(lambda current: current.but(pin=ORIGINAL))
        found = found or Current()
        if self.purges is None:
            self.purges = found.purges
        self._lost = bool(known and known.engines and found.is_blank())
        if known and self._lost:
            self.current = known.but(purges=found.purges)
        elif known or not (found.is_blank() and self._target.baked_current):
            self.current = found

    def _act(self) -> None:
        adopter, states, faults = self.adopter, self._worker.states, self._worker.board.faults
        with faults.border("checking the baked engine"):
            known = self.current or self._target.baked_current or Current()
            if not self._own_ban and (passed := self.probation.step(known, states)):
                self._publish(passed, known)
        if (current := self.current or self._target.baked_current) and not self._own_ban:
            with faults.border("adopting an engine"):
                adopter.follow(current, states)
        with faults.border("capturing a graph"):
            adopter.maintain()
        with faults.border("a shadow check"):
            steady = [state for state in states if state.watch.check() is None]
            if not self._own_ban and (ban := self._shadow.step(steady)):
                # Not the reason: it names an output, and no purge reaches the server's log.
                log.warning("servetune: engine %s is withdrawn; see its status.", ban.engine)
                self._own_ban = ban
                routes = adopter.engine.routes if adopter.engine else ()
                adopter.drop(states, but={r.id for r in routes} - {*ban.faulty.values()})

    def _publish(self, route: Route, known: Current) -> None:
        """For all workers, or for this one alone if the store cannot be written to."""
        target, key = self._target, route.signature.id

        def publishing(current: Current) -> Current:
            if target.seen(current).route(key) or any(ban.concerns(key) for ban in current.bans):
                return current
            base = known if current.is_blank() else current
            after = base.publishing(route, time.time(), [], target.hardware)
            return current.but(published=after.published, engines=after.engines)

        try:
            target.store.put_artifact(target.fetch(route.artifact), route.artifact)
            self.current = target.store.change(publishing)
            target.store.note(f"The baked {route.label} has passed its check on live calls.")
        except (StoreError, OSError):
            self.current, target.baked_current = None, publishing(known)

    def report(self, beat: Heartbeat) -> Heartbeat:
        """The heartbeat, with the engine that serves, and any trouble with it or with the store."""
        followed = self.adopter.followed  # read first, so that it vouches for the rest
        engine, problem = self.adopter.engine, self.adopter.problem
        for activity in ("reading the store", "storing samples", "planning a build"):
            if not problem and (fault := self._worker.board.faults.latest.get(activity)):
                problem = f"{activity.capitalize()} failed: {fault}"
        if not problem and self._lost and engine:
            problem = f"The store has lost engine {engine.id}. It serves on until another is built."
        return beat.but(
            followed=followed,
            engine=engine and engine.id,
            reloads=self.adopter.reloads,
            purges=self.purges or 0,
            problem=problem,
            baked=self.probation.note,
            on_probation=self.probation.is_open,
            shadow_rows=self._shadow.rows,
            shadow_figures=self._shadow.figures,
        )
