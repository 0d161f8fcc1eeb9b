"""One worker's tuning: the two background loops behind its interceptors."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable

import torch

from servetune.hosting import Host
from servetune.model.discovery import holds_any
from servetune.serving import heartbeat
from servetune.serving.faults import Faults
from servetune.serving.follower import Follower
from servetune.serving.interception import Interception
from servetune.serving.launcher import Launcher
from servetune.serving.loops import Loops
from servetune.serving.planner import Planner
from servetune.serving.recorder import Recorders
from servetune.serving.target import Target
from servetune.store.collect import collect, take_turn
from servetune.store.manifests import Current
from servetune.store.purge import catch_up, erase_local
from servetune.store.records import Heartbeat
from servetune.store.store import Home, Store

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
        self.on_beat: Callable[[Heartbeat], None] | None = None
        self.on_wake: Callable[[], None] | None = None
        self._idle: Heartbeat | None = None
        """Of the process that waits for its first call: this one, or its parent."""
        self._reset()

    def _reset(self) -> None:
        self.loops, self.launcher = Loops(self.board.faults), Launcher(self.host.handover)
        self.target: Target | None = None
        """Set last by `_identify`, so it vouches for the parts that are made there."""
        self.heartbeat = self._written = heartbeat.first(self.host)
        self._replaced = self._stopped = False
        self._due: dict[str, float] = {}
        self._waking = threading.Lock()

    def start(self) -> None:
        self.threads = torch.get_num_threads()
        self.loops.start(self.keep, _KEEP_EVERY, self._keep_last)
        self.loops.start(self.follow, _FOLLOW_EVERY, self._follow_last)

    def start_on_first_call(self) -> None:
        """Until then there is no thread and no engine, so the process can fork at no cost."""
        self._idle = self.heartbeat = self.heartbeat.but(why="Waiting for the first call.")
        self.board.wake = self.wake
        self._point()
        with self.board.faults.border("writing the status"):
            self.model.beat(self.heartbeat.but(seen=time.time(), mode=self.settings.mode))

    def wake(self) -> None:
        with self._waking:
            if self.board.wake:
                self.board.wake = None
                if self.on_wake:
                    self.on_wake()
                self.start()

    def forked(self) -> None:
        """In the child of a fork: become a worker of its own, once it is called."""
        if self._stopped:
            return
        # An engine's destructor would wait for threads that were left in the parent.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([dict(vars(self)), self.states]))
        self._idle = self._idle if self.board.wake else None
        self.board.faults = Faults()
        for interceptor in self.interceptors:
            interceptor.forked()
        # Each process needs connections of its own.
        self.model = Store(self.model.store.home, polled=True).model(self.host.name)
        self.default_store = self.default_store and Store(self.default_store.home, polled=True)
        self._reset()
        self.board.wake = self.wake

    def stop(self, patience: float) -> None:
        """Leave every call to the original, end the builder, and store the last samples."""
        with self._waking:
            idle, self.board.wake, self._stopped = self.board.wake, None, True
        self.board.shared.bypass = True
        self.loops.end(patience)
        if idle and self._idle is self.heartbeat:
            with self.board.faults.border("writing the status"):
                if any(beat.id == self.heartbeat.id for beat in self.model.heartbeats()):
                    self.model.beat(self.heartbeat.but(seen=time.time(), closed=True))

    def _keep_last(self) -> None:
        self.launcher.stop()
        self.heartbeat = self.heartbeat.but(closed=True)
        self.keep()

    def _follow_last(self) -> None:
        if self.target:
            self._follower.probation.close()
            self.adopter.drop(self.states)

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
        if self._every(_COLLECT_EVERY, "point"):
            self._point()
        if target := self.target:
            with border("storing samples"):
                self._record(target)
        if self.target and not self._stopped:
            with border("planning a build"):
                self._planner.step()
            if self._every(_INSPECT_EVERY, "inspect"):
                with border("watching the module"):
                    for interceptor in self.roots:
                        interceptor.watch.inspect()
                    modules = [i.module for i in self.roots]
                    self._replaced = not holds_any(self.host.roots, modules)
            if self._every(_COLLECT_EVERY, "collect"):
                with border("collecting old files"):
                    if take_turn(self.model, 0.9 * _COLLECT_EVERY):
                        collect(self.model, self.settings)
        with border("writing the status"):
            self._beat()

    def _point(self) -> None:
        with self.board.faults.border("pointing to the store"):
            if self.default_store:
                self.default_store.point_to(self.host.name, self.model.store)
                catch_up(self.model)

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
            beat = beat.but(target=target.id, hardware=target.hardware, origin=target.origin)
            beat = beat.but(rows=rows, why=why)
            if not beat.problem:
                beat = heartbeat.refused(beat, self.interceptors, self.recorders, self._replaced)
        if beat.engine != self.heartbeat.engine:
            self.board.stopwatch.restart()
        refused = beat.refusal not in (None, self.heartbeat.refusal)
        log = str(self.model.log_path(beat.target))
        beat = beat.but(seen=time.time(), log=log, request=self.board.stopwatch.summary())
        self.heartbeat = beat
        try:
            if refused:
                heartbeat.log_refusal(beat, self.model)
            if heartbeat.is_due(beat, self._written, self.model.store.pace.beat):
                self._written = beat
                self.model.beat(beat)
            if self._idle and self._idle.id != beat.id:  # it has forked, and serves nothing
                self.model.forget(self._idle)
            self._idle = None
        finally:
            if self.on_beat:
                self.on_beat(beat)
