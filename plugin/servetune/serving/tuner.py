"""One worker's tuning: its interceptors, and the two background loops behind them."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from servetune import policy
from servetune.data import digest
from servetune.errors import Damaged, one_line
from servetune.hosts.torchserve.config_file import check_config
from servetune.machine import Process
from servetune.model.discovery import device_of, find_modules, holds_any, weights
from servetune.serving.adopter import Adopter
from servetune.serving.faults import log
from servetune.serving.heartbeat import HeartbeatWriter, counted, obstacle
from servetune.serving.interceptor import Interceptor, Switchboard
from servetune.serving.launcher import Launcher
from servetune.serving.recorder import Recorder
from servetune.serving.request_words import Vocabulary
from servetune.serving.shadow import Shadow
from servetune.serving.signature_state import SignatureState
from servetune.serving.target import Target
from servetune.settings import Settings, parse_settings
from servetune.store.baked import seed
from servetune.store.collect import collect, take_turn
from servetune.store.manifests import ORIGINAL, Ban, Current
from servetune.store.purge import catch_up, erase_local
from servetune.store.records import Heartbeat
from servetune.store.store import Home, Store, usual_home

_KEEP_EVERY = 0.5
_FOLLOW_EVERY = 0.1
_INSPECT_EVERY = 5.0
_COLLECT_EVERY = 120.0


class Deployment(NamedTuple):
    """How the server runs the model."""

    name: str
    version: str
    model_dir: Path
    gpu_id: int | None = None
    batch_size: int | None = None


class Tuner:
    """Making one only intercepts the modules. All slow work is in `keep` and `follow`.

    `start` runs each of the two in a thread; tests may step them by hand instead.
    """

    def __init__(
        self,
        deployment: Deployment,
        roots: Iterable[object],
        section: object,
        home: Home | None = None,
    ) -> None:
        self.deployment = deployment
        # Until the settings and SERVETUNE_HOME have been found valid.
        self.model = Store(home or usual_home()).model(deployment.name)
        self.board = Switchboard()
        self.settings = Settings()
        self.interceptors: list[Interceptor] = []
        self.launcher = Launcher()
        self.target: Target | None = None
        self.on_beat: Callable[[Heartbeat], None] | None = None
        self.heartbeat = Heartbeat(
            id=uuid.uuid4().hex[:12],
            process=Process.current(),
            started=time.time(),
            seen=0.0,
            version=deployment.version,
            replica=digest(Process.current().namespace, os.getppid(), length=8),
            model_dir=str(deployment.model_dir),
        )
        self._heartbeats = HeartbeatWriter(self.heartbeat)
        self._threads = torch.get_num_threads()
        self._recorders: dict[SignatureState, Recorder] = {}
        self._current: Current | None = None
        self._own_ban: Ban | None = None
        self._purges: int | None = None
        self._latest_ban = 0.0
        self._why = "Starting."
        self._default: Store | None = None
        self._roots = list(roots)
        self._seeded = self._replaced = self._lost = False
        self._due: dict[str, float] = {}
        try:
            self._default = Store(home, polled=True)
            self.model = self._default.model(deployment.name)
            check_config(deployment.model_dir)
            self.settings = parse_settings(section)
            self.board.close_calls = self.settings.close_calls
            if self.settings.store:
                self.model = Store(self.settings.store, polled=True).model(deployment.name)
            modules = find_modules(self._roots, self.settings.modules)
            whole = find_modules(self._roots, None) if self.settings.modules else modules
            self._inner = tuple(path for path, one in modules.items() if one not in whole.values())
            self._device = device_of(modules.values())
            self.interceptors = [
                Interceptor(path, module, self._device, self.board)
                for path, module in modules.items()
            ]
            for interceptor in self.interceptors:
                interceptor.install()
        except Exception as error:  # noqa: BLE001 - tuning never fails a request
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.board.faults.counts["starting"] += 1
        self.board.off = one_line(error)
        log.error("servetune: %s is served untuned: %s", self.deployment.name, self.board.off)

    def start(self) -> None:
        for step, pause in ((self.keep, _KEEP_EVERY), (self.follow, _FOLLOW_EVERY)):
            name = f"servetune-{step.__name__}"
            threading.Thread(target=self._loop, args=(step, pause), name=name, daemon=True).start()

    def _loop(self, step: Callable[[], None], pause: float) -> None:
        while True:
            with self.board.faults.border("the background loop"):
                step()
            time.sleep(pause)

    @property
    def states(self) -> list[SignatureState]:
        """The busiest first."""
        states = [state for i in self.interceptors for state in list(i.states.values())]
        return sorted(states, key=lambda state: -state.calls)

    def _every(self, seconds: float, what: str) -> bool:
        due = time.monotonic() >= self._due.get(what, 0.0)
        if due:
            self._due[what] = time.monotonic() + seconds
        return due

    def _identify(self) -> Target:
        model, device, settings = self.model, self._device, self.settings
        target = Target(model, self.interceptors, device, self.deployment.model_dir, settings)
        self.adopter = Adopter(model, target, device, settings, self._threads)
        self._shadow = Shadow(settings)
        modules = [interceptor.module for interceptor in self.interceptors]
        self._vocabulary = Vocabulary(modules, self.deployment.model_dir)
        return target

    def keep(self) -> None:
        """Record, start a builder if one is due, tidy up, and report."""
        border = self.board.faults.border
        if self.target is None and not self.board.off:
            try:
                self.target = self._identify()
            except Exception as error:  # noqa: BLE001 - tuning never fails a request
                self._give_up(error)
        if self._default and self._every(_COLLECT_EVERY, "point"):
            with border("pointing to the store"):
                self._default.point_to(self.deployment.name, self.model.store)
                catch_up(self.model)
        if target := self.target:
            with border("storing samples"):
                self._record(target)
            with border("planning a build"):
                self._plan(target)
            if self._every(_INSPECT_EVERY, "inspect"):
                with border("watching the module"):
                    for interceptor in self.interceptors:
                        interceptor.watch.inspect()
                    self._replaced = not holds_any(
                        self._roots, [i.module for i in self.interceptors]
                    )
            if self._every(_COLLECT_EVERY, "collect"):
                with border("collecting old files"):
                    if take_turn(self.model, 0.9 * _COLLECT_EVERY):
                        collect(self.model, self.settings)
        with border("writing the status"):
            self._beat()

    def _record(self, target: Target) -> None:
        for state in self.states:
            if state not in self._recorders:
                traffic, pace = self.model.traffic(state.id), self.model.store.pace
                self._recorders[state] = Recorder(
                    state, traffic, self.settings, self.heartbeat.id, target.fingerprint, pace
                )
            self._recorders[state].take()
        current = self._current or Current()
        purged = self._purges is not None and current.purges > self._purges
        if purged:
            self.launcher.stop()
            erase_local(self.model)
        bans = [b for b in current.bans if b.kind == "withdrawn" and b.time > self._latest_ban]
        attempts = target.store.ledger().seen_by(target.hardware, current).attempts
        for state, recorder in self._recorders.items():
            attempt = attempts.get(state.id)
            if purged:
                recorder.forget()
            withdrawn = max((ban.time for ban in bans if ban.concerns(state.id)), default=0.0)
            if attempt and withdrawn > attempt.time:
                recorder.want_fresh(withdrawn)
            recorder.look_for_drift(attempt.traffic if attempt else None)
            recorder.step()
        self._latest_ban = max([self._latest_ban, *(ban.time for ban in bans)])
        if self._purges is not None:
            self._purges = current.purges

    def _plan(self, target: Target) -> None:
        if target.baked_current and not self._seeded:
            with contextlib.suppress(Damaged):  # the adopter finds that too, and says so
                seed(target.store, target.baked)
            self._seeded = True
        target.store.check()
        current, ledger = target.store.current() or Current(), target.store.ledger()
        stored = [r.state.signature for r in self._recorders.values() if r.traffic().entries]
        stored += [route.signature for engine in current.engines for route in engine.routes]
        self._vocabulary.mark(stored, target.store)
        if self.launcher.busy(current.rebuilds):
            self._why = self.launcher.problem or "A builder is at work."
            return
        states = [state for state in self.states if state in self._recorders]
        changed = {i.path for i in self.interceptors if i.watch.lasting}
        recorders = [self._recorders[n] for n in states if n.signature.module not in changed]
        traffic = [recorder.traffic() for recorder in recorders if not recorder.problem]
        if current.rebuilds > ledger.rebuilds and not states:
            # An operator need not wait for this worker to see traffic of its own.
            keys = self.model.signatures()
            traffic = [policy.Traffic(key, self.model.traffic(key).entries()) for key in keys]
        snapshot = policy.Snapshot(time.time(), traffic, current, ledger, target.hardware)
        decision = policy.decide(snapshot, self.settings)
        if isinstance(decision, policy.Wait):
            self._why = decision.why
        elif target.store.is_idle_since(decision.basis):
            for recorder in recorders:
                recorder.write_counts()
            job = policy.Job(
                id=uuid.uuid4().hex,
                order=decision,
                home=str(self.model.store.home),
                model=self.deployment.name,
                target=target.id,
                fingerprint=target.fingerprint,
                hardware=target.hardware,
                weights=target.weights,
                weight_bytes=sum(t.nbytes for i in self.interceptors for t in weights(i.module)),
                device=str(self._device),
                settings=self.settings,
                threads=self._threads,
                busiest=tuple(state.id for state in states),
                inner=self._inner,
                rest=self.board.stopwatch.rest(),
                outputs=self._output_names(),
                model_dir=str(self.deployment.model_dir),
                gpu_id=self.deployment.gpu_id,
                batch_size=self.deployment.batch_size,
                python_path=tuple(sys.path),
                parent=os.getpid(),
            )
            self.launcher.start(job, self.model.log_file(target.id))
            self._why = "A builder is at work."
            log.info("servetune: building for %s: %s", self.deployment.name, decision.trigger)

    def _output_names(self) -> tuple[str, ...] | None:
        known = [recorder for recorder in self._recorders.values() if recorder.output_names]
        if {r.state.signature.module for r in known} != {i.path for i in self.interceptors}:
            return None
        return tuple(name for recorder in known for name in recorder.output_names)

    def follow(self) -> None:
        """Adopt what `current` names, and check the engine that serves."""
        target, border = self.target, self.board.faults.border
        if target is None:
            return
        with border("reading the store"):
            self.model.store.documents.check()
            if self._own_ban:
                target.store.ban(self._own_ban)
                self._own_ban = None
            self._read_current(target)
        states = self.states
        with (
            torch.no_grad(),
            torch.cuda.device(self._device if self._device.type == "cuda" else -1),
        ):
            if (current := self._current or target.baked_current) and not self._own_ban:
                with border("adopting an engine"):
                    self.adopter.follow(current, states)
            with border("capturing a graph"):
                self.adopter.maintain()
            with border("a shadow check"):
                steady = [state for state in states if state.watch.check() is None]
                if not self._own_ban and (ban := self._shadow.step(steady)):
                    # Not the reason: it names an output, and no purge reaches the server's log.
                    log.warning("servetune: engine %s is withdrawn; see its status.", ban.engine)
                    self._own_ban = ban
                    routes = self.adopter.engine.routes if self.adopter.engine else ()
                    self.adopter.drop(states, but={r.id for r in routes} - {*ban.faulty.values()})

    def _read_current(self, target: Target) -> None:
        """A missing or unreadable `current` changes nothing, nor does one that starts afresh."""
        known, found = self._current, target.store.current()
        if found is None and known and known.pin == ORIGINAL:
            found = target.store.change(lambda current: current.but(pin=ORIGINAL))
        found = found or Current()
        if self._purges is None:
            self._purges = found.purges  # those were before this worker's time
        self._lost = bool(known and known.engines and found.is_blank())
        if known and self._lost:
            self._current = known.but(purges=found.purges)
        elif known or not (found.is_blank() and target.baked_current):
            self._current = found

    def _problem(self, calls: int) -> str | None:
        if self.board.off:
            return self.board.off
        if self.target and self.adopter.problem:
            return self.adopter.problem
        for activity in ("reading the store", "storing samples", "planning a build"):
            if fault := self.board.faults.latest.get(activity):
                return f"{activity.capitalize()} failed: {fault}"
        if self._lost and (engine := self.adopter.engine):
            return f"The store has lost engine {engine.id}. It serves on until another is built."
        if self._replaced:
            return "Not tuned: the handler replaced its module after initialize."
        reason = obstacle(self.interceptors, self._recorders.values(), calls)
        return reason and f"Not tuned: {reason}."

    def _beat(self) -> None:
        beat = counted(self.heartbeat, self.interceptors)
        beat = beat.but(
            mode=self.settings.mode,
            problem=self._problem(beat.calls),
            why=self._why,
            purges=self._purges or 0,
            rows=sum(recorder.rows for recorder in self._recorders.values()),
            faults=dict(self.board.faults.counts),
        )
        if target := self.target:
            beat = beat.but(
                followed=self.adopter.followed,  # read first, so that it vouches for the rest
                target=target.id,
                hardware=target.hardware,
                engine=self.adopter.engine and self.adopter.engine.id,
                reloads=self.adopter.reloads,
                shadow_rows=self._shadow.rows,
                shadow_figures=self._shadow.figures,
            )
        self.heartbeat = beat.but(seen=time.time())
        try:
            self._heartbeats.write(self.heartbeat, self.model)
        finally:
            if self.on_beat:
                self.on_beat(self.heartbeat)
