"""The runtimes that engines are built for. Each has a folder, whose `backend.py` is its way in."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from servetune.errors import Untunable
from servetune.versions import zip_equal

if TYPE_CHECKING:
    from servetune.backends.interface import Backend

# Every builder imports ONNX Runtime. The thread that would report on it to Microsoft makes the
# child of a fork hang or abort at its exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

DEVICES = {
    "onnxruntime": "cpu",
    "openvino": "cpu",
    "tensorrt": "cuda",
    "pytorch": "cuda",
    "inductor": "cuda",
}
"""Every backend, with the kind of device that it runs on. The first of a kind is its default."""
SATURATION = "servetune.saturation"
"""The last output of an engine with statically quantized activations."""


@functools.cache
def get(name: str) -> Backend:
    backend: Backend = importlib.import_module(f"{__name__}.{name}.backend").BACKEND
    return backend


def named(device: str, wanted: Collection[str] | None) -> list[str]:
    """Those of the `wanted` that are for `cpu` or `cuda`. Raises Untunable if none is."""
    names = [name for name, kind in DEVICES.items() if kind == device]
    chosen = [name for name in names if name in (wanted or names)]
    if not chosen:
        what = f"servetune.backends names no backend for the module's device, {device}."
        raise Untunable(what, f"Add {' or '.join(names)}.", "setting", "backends")
    return chosen


def usable(device: str, wanted: Collection[str] | None = None) -> list[Backend]:
    """Those of the `wanted` that run here. Raises Untunable if none does."""
    chosen = [get(name) for name in named(device, wanted)]
    refusals = [backend.unavailable() for backend in chosen]
    if refusals[0] and all(refusals):
        raise Untunable(refusals[0].what, refusals[0].remedy, "backend", chosen[0].name)
    return [backend for backend, refusal in zip_equal(chosen, refusals) if not refusal]
