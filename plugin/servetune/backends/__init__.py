"""The runtimes that engines are built for. Each has a folder, whose `backend.py` is its way in."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Collection
from typing import TYPE_CHECKING

from servetune.errors import Untunable
from servetune.versions import zip_equal

if TYPE_CHECKING:
    from servetune.backends.interface import Backend

DEVICES = {
    "onnxruntime": "cpu",
    "openvino": "cpu",
    "tensorrt": "cuda",
}
"""Every backend, with the kind of device that it runs on. The first of a kind is its default."""
SATURATION = "servetune.saturation"
"""The last output of an engine with statically quantized activations."""


@functools.cache
def get(name: str) -> Backend:
    backend: Backend = importlib.import_module(f"{__name__}.{name}.backend").BACKEND
    return backend


def usable(device: str, wanted: Collection[str] | None = None) -> list[Backend]:
    """Those of the `wanted` that run here on `cpu` or `cuda`. Raises Untunable if none does."""
    names = [name for name, kind in DEVICES.items() if kind == device]
    chosen = [get(name) for name in names if name in (wanted or names)]
    refusals = [backend.unavailable() for backend in chosen]
    if not chosen:
        what = f"servetune.backends names no backend for the module's device, {device}."
        raise Untunable(what, f"Add {' or '.join(names)}.", "setting", "backends")
    if refusals[0] and all(refusals):
        raise Untunable(refusals[0].what, refusals[0].remedy, "backend", chosen[0].name)
    return [backend for backend, refusal in zip_equal(chosen, refusals) if not refusal]
