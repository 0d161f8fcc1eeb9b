"""Asks the policy whether a build is due, and starts the builder if so."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import uuid

from servetune import policy
from servetune.errors import Damaged
from servetune.model.discovery import weights
from servetune.model.generators import SUFFIX
from servetune.serving.faults import log
from servetune.serving.interception import Interception
from servetune.serving.launcher import Launcher
from servetune.serving.recorder import Recorders
from servetune.serving.request_words import Vocabulary
from servetune.serving.target import Target
from servetune.store.baked import seed
from servetune.store.manifests import Current

_AT_WORK = "A builder is at work."


class Planner:
    def __init__(
        self, worker: Interception, target: Target, recorders: Recorders, launcher: Launcher
    ) -> None:
        self._worker, self._target = worker, target
        self._recorders, self._launcher = recorders, launcher
        self._vocabulary = Vocabulary([i.module for i in worker.roots], worker.host.folder)
        self._seeded = False
        self.why = "Starting."
        """What the worker waits for."""

    def step(self) -> None:
        model, target, recorders = self._worker.model, self._target, self._recorders.all
        if target.baked_current and not self._seeded:
            with contextlib.suppress(Damaged):  # the adopter finds that too, and says so
                seed(target.store, target.baked)
            self._seeded = True
        target.store.check()
        current, ledger = target.store.current() or Current(), target.store.ledger()
        stored = [r.state.signature for r in recorders if r.traffic().entries]
        stored += [route.signature for engine in current.engines for route in engine.routes]
        self._vocabulary.mark(stored, target.store)
        if self._launcher.busy(current.rebuilds):
            self.why = self._launcher.problem or _AT_WORK
            return
        steady = [recorder for recorder in recorders if not recorder.state.watch.lasting]
        traffic = [recorder.traffic() for recorder in steady if not recorder.problem]
        if current.rebuilds > ledger.rebuilds and not recorders:
            # An operator need not wait for this worker to see traffic of its own.
            keys = model.signatures()
            traffic = [policy.Traffic(key, model.traffic(key).entries()) for key in keys]
        snapshot = policy.Snapshot(time.time(), traffic, current, ledger, target.hardware)
        decision = policy.decide(snapshot, self._worker.settings)
        if isinstance(decision, policy.Wait):
            self.why = decision.why
        elif target.store.is_idle_since(decision.basis):
            for recorder in steady:
                recorder.write_counts()
            self._launcher.start(self._job(decision), model.log_file(target.id))
            self.why = _AT_WORK
            log.info("servetune: building for %s: %s", model.name, decision.trigger)

    def _job(self, order: policy.Order) -> policy.Job:
        worker, target = self._worker, self._target
        return policy.Job(
            id=uuid.uuid4().hex,
            order=order,
            home=str(worker.model.store.home),
            model=worker.host.name,
            target=target.id,
            fingerprint=target.fingerprint,
            hardware=target.hardware,
            weights=target.weights,
            copied=worker.host.sends_copies,
            weight_bytes=sum(t.nbytes for i in worker.roots for t in weights(i.module)),
            device=str(worker.device),
            settings=worker.settings,
            threads=worker.threads,
            busiest=tuple(recorder.state.id for recorder in self._recorders.all),
            inner=worker.inner,
            rest=worker.board.stopwatch.rest(),
            steps={i.path + SUFFIX: i.stepper.steps_a_sequence for i in worker.roots if i.stepper},
            outputs=self._recorders.output_names({i.path for i in worker.interceptors}),
            loader=worker.host.loader,
            model_dir=str(worker.host.folder or ""),
            python_path=tuple(sys.path),
            parent=os.getpid(),
        )
