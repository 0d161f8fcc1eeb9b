"""What a worker's engines must have been built for, and where it finds them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import torch

from servetune.data import digest
from servetune.errors import Damaged, StoreError
from servetune.model import identity
from servetune.serving.interceptor import Interceptor
from servetune.settings import Settings
from servetune.store.baked import open_baked
from servetune.store.manifests import Artifact, Current
from servetune.store.store import ModelStore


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
        self.weights = identity.weights_digest(modules)
        attributes = [sorted(i.watch.attributes.items()) for i in interceptors]
        self.fingerprint = digest(
            self.weights, identity.code_digest(modules, model_dir), attributes
        )
        self.id = digest(self.fingerprint, self.hardware, settings.gated_under())
        self.store = model.target(self.id)
        self.baked = open_baked(model_dir, self.id)
        self.baked_current: Current | None = None
        """What serves until the store has been read and says otherwise."""
        with contextlib.suppress(StoreError):
            self.baked_current = self.baked.current()

    def fetch(self, artifact: Artifact) -> Path:
        """From the archive if it is baked in, else from the store. Raises Damaged."""
        with contextlib.suppress(Damaged):
            return self.baked.fetch(artifact)
        return self.store.fetch(artifact)
