"""Keeps a worker on the engine that the store names, for as long as its shadow checks pass."""

from __future__ import annotations

from collections.abc import Sequence

from servetune.serving.adopter import Adopter
from servetune.serving.faults import Faults, log
from servetune.serving.shadow import Shadow
from servetune.serving.signature_state import SignatureState
from servetune.serving.target import Target
from servetune.store.manifests import ORIGINAL, Ban, Current


class Follower:
    def __init__(self, target: Target, adopter: Adopter, shadow: Shadow) -> None:
        self._target, self._adopter, self.shadow = target, adopter, shadow
        self.current: Current | None = None
        self.purges: int | None = None
        """Those that this worker has carried out, or that were before its time."""
        self.lost = False
        """Whether the store has forgotten the engines that it had."""
        self._own_ban: Ban | None = None

    def read(self) -> None:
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
        self.lost = bool(known and known.engines and found.is_blank())
        if known and self.lost:
            self.current = known.but(purges=found.purges)
        elif known or not (found.is_blank() and self._target.baked_current):
            self.current = found

    def act(self, states: Sequence[SignatureState], faults: Faults) -> None:
        adopter = self._adopter
        if (current := self.current or self._target.baked_current) and not self._own_ban:
            with faults.border("adopting an engine"):
                adopter.follow(current, states)
        with faults.border("capturing a graph"):
            adopter.maintain()
        with faults.border("a shadow check"):
            steady = [state for state in states if state.watch.check() is None]
            if not self._own_ban and (ban := self.shadow.step(steady)):
                # Not the reason: it names an output, and no purge reaches the server's log.
                log.warning("servetune: engine %s is withdrawn; see its status.", ban.engine)
                self._own_ban = ban
                routes = adopter.engine.routes if adopter.engine else ()
                adopter.drop(states, but={r.id for r in routes} - {*ban.faulty.values()})
