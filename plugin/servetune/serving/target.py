"""What a worker's engines must have been built for, and where it finds them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from servetune import backends
from servetune.data import digest
from servetune.errors import Damaged, StoreError
from servetune.model import identity
from servetune.model.nested_code import nested_code
from servetune.model.watch import CHANGED
from servetune.serving.interception import Interception
from servetune.serving.interceptor import Interceptor
from servetune.serving.strangers import find_stranger
from servetune.store import heirs
from servetune.store.baked import ADDED, open_baked
from servetune.store.manifests import Artifact, Current
from servetune.store.records import Origin

_READINGS = 10
_PAUSE = 0.1
_UNKNOWN = "an unknown release"


class Target:
    """Making one reads every weight. Raises ServeTuneError if the device has no backend."""

    def __init__(self, worker: Interception) -> None:
        model, interceptors, device = worker.model, worker.roots, worker.device
        model_dir, settings = worker.host.folder, worker.settings
        machine, self.hardware = identity.hardware_of(device, settings.backends)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        modules = {i.path: i.module for i in interceptors}
        self.weights = _weights_digest(interceptors, worker.host.sends_copies)
        attributes = [sorted(i.watch.attributes.items()) for i in interceptors]
        self.fingerprint = digest(
            self.weights, identity.code_digest(modules, model_dir), attributes
        )
        first = backends.get(next(k for k, kind in backends.DEVICES.items() if kind == device.type))
        release = _UNKNOWN if first.unavailable() else first.release()
        old = digest(self.fingerprint, f"{release} on {machine}", settings.gated_under())
        for more in filter(None, (model_dir and nested_code(model_dir, ADDED), worker.host.code)):
            self.fingerprint = digest(self.fingerprint, more)
        model_dir = model_dir or Path(__file__).parent  # where nothing is baked
        own = digest(self.fingerprint, machine, settings.gated_under())
        self.id = heirs.target_id(model, partial(open_baked, model_dir), old, own)
        self.store = model.target(self.id)
        self._release = release if self.id == old else _UNKNOWN
        if self.id != own:
            with contextlib.suppress(StoreError, OSError):
                self.store.change(self._with_release)
                hardware = f"{self._release} on {machine}"
                self.store.record(lambda ledger: ledger.but(hardware=ledger.hardware or hardware))
        self.baked = open_baked(model_dir, own)
        if self.id == old and not heirs.has_decided(self.baked):
            self.baked = open_baked(model_dir, old)
        self.baked_current: Current | None = None
        """What serves until the store has been read and says otherwise."""
        with contextlib.suppress(StoreError):
            self.baked_current = self.baked.current()
        self.origin = Origin(
            fingerprint=self.fingerprint,
            weights=self.weights,
            torch=str(torch.__version__),
            machine=machine,
            gate=settings.gated_under(),
            padding_unused=settings.padding_unused,
        )
        on_cpu = device.type == "cpu"
        self.stranger = find_stranger(model_dir, self.baked, self.origin, self.hardware, on_cpu)

    def _with_release(self, current: Current) -> Current:
        return current.but(release=current.release or self._release)

    def seen(self, current: Current) -> Current:
        """With only the routes that this worker may load."""
        return self._with_release(current).seen_by(self.hardware)

    def fetch(self, artifact: Artifact) -> Path:
        """From the archive if it is baked in, else from the store. Raises Damaged."""
        for baked in (self.baked, *([self.stranger.files] if self.stranger else ())):
            with contextlib.suppress(Damaged):
                return baked.fetch(artifact)
        return self.store.fetch(artifact)


def _weights_digest(interceptors: Sequence[Interceptor], portable: bool) -> str:
    """Of the weights that `initialize` left, though requests may be swapping them meanwhile.

    A module that is never caught with them gets no engine, even if they come back.
    """
    modules = {i.path: i.module for i in interceptors}
    for tries_left in reversed(range(_READINGS)):
        before = {i.watch: i.watch.lapses for i in interceptors}
        if not (tries_left and any(watch.check() is CHANGED for watch in before)):
            found = identity.weights_digest(modules, portable)
            moved = [w for w, lapses in before.items() if w.check() is CHANGED or w.lapses > lapses]
            if not (tries_left and moved):
                break
        time.sleep(_PAUSE)
    for watch in moved:
        watch.end()
    return found
