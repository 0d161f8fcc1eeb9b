"""What a worker's engines must have been built for, and where it finds them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from servetune.data import digest
from servetune.errors import Damaged, StoreError
from servetune.model import identity
from servetune.model.nested_code import nested_code
from servetune.model.watch import CHANGED
from servetune.serving.interceptor import Interceptor
from servetune.settings import Settings
from servetune.store import heirs
from servetune.store.baked import ADDED, open_baked
from servetune.store.manifests import Artifact, Current
from servetune.store.store import ModelStore

_READINGS = 10
_PAUSE = 0.1


class Target:
    """Making one reads every weight. Raises ServeTuneError if the device has no backend."""

    def __init__(
        self,
        model: ModelStore,
        interceptors: Sequence[Interceptor],
        device: torch.device,
        model_dir: Path,
        settings: Settings,
    ) -> None:
        self.hardware = identity.hardware_of(device).description
        if device.type == "cuda":
            torch.cuda.set_device(device)
        modules = {i.path: i.module for i in interceptors}
        self.weights = _weights_digest(interceptors)
        attributes = [sorted(i.watch.attributes.items()) for i in interceptors]
        self.fingerprint = digest(
            self.weights, identity.code_digest(modules, model_dir), attributes
        )
        self.id = baked = digest(self.fingerprint, self.hardware, settings.gated_under())
        if nested := nested_code(model_dir, ADDED):
            self.fingerprint = digest(self.fingerprint, nested)
            own = digest(self.fingerprint, self.hardware, settings.gated_under())
            self.id, baked = self._inherit(model, model_dir, self.id, own)
        self.store = model.target(self.id)
        self.baked = open_baked(model_dir, baked)
        self.baked_current: Current | None = None
        """What serves until the store has been read and says otherwise."""
        with contextlib.suppress(StoreError):
            self.baked_current = self.baked.current()

    def _inherit(self, model: ModelStore, model_dir: Path, old: str, own: str) -> tuple[str, str]:
        """The ids in the store and in the archive. `old` leaves out the nested code."""
        heir = heirs.Heir(fingerprint=self.fingerprint)
        stored, baked = model.target(old), open_baked(model_dir, old)
        in_store, in_archive = heirs.heir_of(stored), heirs.heir_of(baked)
        inherits = in_store == heir
        if in_store is None and in_archive in (None, heir):
            settled = any(map(heirs.has_decided, (model.target(own), open_baked(model_dir, own))))
            if not settled and any(map(heirs.has_decided, (stored, baked))):
                inherits = heirs.claim(stored, heir)
        from_archive = in_archive == heir or (inherits and in_archive is None)
        return old if inherits else own, old if from_archive and heirs.has_decided(baked) else own

    def fetch(self, artifact: Artifact) -> Path:
        """From the archive if it is baked in, else from the store. Raises Damaged."""
        with contextlib.suppress(Damaged):
            return self.baked.fetch(artifact)
        return self.store.fetch(artifact)


def _weights_digest(interceptors: Sequence[Interceptor]) -> str:
    """Of the weights that `initialize` left, though requests may be swapping them meanwhile.

    A module that is never caught with them gets no engine, even if they come back.
    """
    modules = {i.path: i.module for i in interceptors}
    for tries_left in reversed(range(_READINGS)):
        before = {i.watch: i.watch.lapses for i in interceptors}
        if not (tries_left and any(watch.check() is CHANGED for watch in before)):
            found = identity.weights_digest(modules)
            moved = [w for w, lapses in before.items() if w.check() is CHANGED or w.lapses > lapses]
            if not (tries_left and moved):
                break
        time.sleep(_PAUSE)
    for watch in moved:
        watch.end()
    return found
