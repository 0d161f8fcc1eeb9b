"""One worker's tuning: the two background loops behind its interceptors."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from servetune.hosting import Host
from servetune.model.discovery import holds_any
from servetune.serving import heartbeat
from servetune.serving.follower import Follower
from servetune.serving.interception import Interception
from servetune.serving.launcher import Launcher
from servetune.serving.planner import Planner
from servetune.serving.recorder import Recorders
from servetune.serving.target import Target
from servetune.store.collect import collect, take_turn
from servetune.store.manifests import Current
from servetune.store.purge import catch_up, erase_local
from servetune.store.records import Heartbeat
from servetune.store.store import Home

_KEEP_EVERY = 0.5
_FOLLOW_EVERY = 0.1
_INSPECT_EVERY = 5.0
_COLLECT_EVERY = 120.0


class Tuner(Interception):
    """Making one only intercepts the modules. All slow work is in `keep` and `follow`.

    `start` runs each of the two in a thread; tests may step them by hand instead.
    """

    def __init__(self, host: Host, home: Home | None = None) -> None:
        super().__init__(host, home)
        self.launcher = Launcher()
        self.target: Target | None = None
        """Set last by `_identify`, so it vouches for the parts that are made there."""
        self.on_beat: Callable[[Heartbeat], None] | None = None
        self.heartbeat = self._written = heartbeat.first(host)
        self._replaced = False
        self._due: dict[str, float] = {}

    def start(self) -> None:
        for step, pause in ((self.keep, _KEEP_EVERY), (self.follow, _FOLLOW_EVERY)):
            name = f"servetune-{step.__name__}"
            threading.Thread(target=self._loop, args=(step, pause), name=name, daemon=True).start()

    def _loop(self, step: Callable[[], None], pause: float) -> None:
        while True:
            with self.board.faults.border("the background loop"):
                step()
            time.sleep(pause)

    def _every(self, seconds: float, what: str) -> bool:
        due = time.monotonic() >= self._due.get(what, 0.0)
        if due:
            self._due[what] = time.monotonic() + seconds
        return due

    def _identify(self) -> None:
        target = Target(self)
        self._follower = Follower(self, target)
        self.adopter = self._follower.adopter
        self.recorders = Recorders(self.model, self.settings, self.heartbeat.id, target.fingerprint)
        self._planner = Planner(self, target, self.recorders, self.launcher)
        self.target = target

    def keep(self) -> None:
        """Record, start a builder if one is due, tidy up, and report."""
        border = self.board.faults.border
        if self.target is None and not self.board.off:
            try:
                self._identify()
            except Exception as error:  # noqa: BLE001 - tuning never fails a request
                self.give_up(error)
        if self.default_store and self._every(_COLLECT_EVERY, "point"):
            with border("pointing to the store"):
                self.default_store.point_to(self.host.name, self.model.store)
                catch_up(self.model)
        if target := self.target:
            with border("storing samples"):
                self._record(target)
            with border("planning a build"):
                self._planner.step()
            if self._every(_INSPECT_EVERY, "inspect"):
                with border("watching the module"):
                    for interceptor in self.interceptors:
                        interceptor.watch.inspect()
                    modules = [i.module for i in self.interceptors]
                    self._replaced = not holds_any(self.host.roots, modules)
            if self._every(_COLLECT_EVERY, "collect"):
                with border("collecting old files"):
                    if take_turn(self.model, 0.9 * _COLLECT_EVERY):
                        collect(self.model, self.settings)
        with border("writing the status"):
            self._beat()

    def _record(self, target: Target) -> None:
        self.recorders.take(self.states)
        known = self._follower.current
        current = known or Current()
        if purged := current.purges > (self._follower.purges or 0):
            self.launcher.stop()
            erase_local(self.model)
        ledger = target.store.ledger().seen_by(target.hardware, current)
        self.recorders.step(current, ledger, purged)
        if known:
            self._follower.purges = current.purges

    def follow(self) -> None:
        """Adopt what `current` names, and check the engine that serves."""
        if self.target:
            self._follower.step()

    def _beat(self) -> None:
        beat = heartbeat.counted(self.heartbeat, self)
        if target := self.target:
            rows, why = sum(recorder.rows for recorder in self.recorders.all), self._planner.why
            beat = self._follower.report(beat)
            beat = beat.but(target=target.id, hardware=target.hardware, rows=rows, why=why)
            if not beat.problem:
                beat = heartbeat.refused(beat, self.interceptors, self.recorders, self._replaced)
        self.heartbeat = beat = beat.but(seen=time.time())
        try:
            if heartbeat.is_due(beat, self._written, self.model.store.pace.beat):
                self._written = beat
                self.model.beat(beat)
        finally:
            if self.on_beat:
                self.on_beat(beat)
