"""A baked engine that a worker cannot take as it is: what differs, and whether that matters."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import NamedTuple

from servetune.errors import StoreError
from servetune.store.baked import baked_targets, open_baked, origin_of
from servetune.store.manifests import Current, Route
from servetune.store.records import Origin
from servetune.store.target import TargetStore

_AGAIN = "Bake it again on a machine like this one, with 'servetune try --bake'."


class Stranger(NamedTuple):
    files: TargetStore
    routes: dict[str, Route]
    """By signature."""
    difference: str
    obstacle: str | None
    """Why no check on live calls could make up for that, and the remedy."""
    gated: bool
    """Whether it has passed the gate with this worker's settings."""


def find_stranger(
    model_dir: Path, own: TargetStore, here: Origin, hardware: str, on_cpu: bool
) -> Stranger | None:
    """The likest of the baked engines. `own` is where one for this very target would be."""
    found = []
    for name in baked_targets(model_dir):
        files = open_baked(model_dir, name)
        with contextlib.suppress(StoreError):
            current = files.current() or Current()
            routes = [route for engine in current.engines for route in engine.routes]
            origin = here if name == own.prefix else origin_of(files)
            if origin == here:
                taken = {route.signature.id for route in routes if current.can_run(route, hardware)}
                if not (routes := [r for r in routes if r.signature.id not in taken]):
                    return None
            lacking = (
                each.release or current.release
                for route in routes
                for each in route.whole
                if not current.can_run(each, hardware)
            )
            differences = _differences(origin, here, sorted(set(lacking)), hardware)
            found.append(
                Stranger(
                    files,
                    {route.signature.id: route for route in routes},
                    ", and ".join(differences),
                    _obstacle(origin, here, on_cpu),
                    gated=bool(origin and origin.gate == here.gate),
                )
            )
    return min(
        found, key=lambda s: (bool(s.obstacle), not s.gated, len(s.difference)), default=None
    )


def _differences(origin: Origin | None, here: Origin, lacking: list[str], has: str) -> list[str]:
    found = []
    if lacking:
        found.append(
            f"was built with {', '.join(lacking)}, but a worker has {has.split(' on ')[0]}"
        )
    if origin is None:
        return found or ["was built for another machine, model or gate"]
    if origin.weights != here.weights:
        found.append("was built from other weights")
    elif origin.torch != here.torch:
        found.append(f"was built from torch {origin.torch}, but a worker has {here.torch}")
    elif origin.fingerprint != here.fingerprint:
        found.append("was built from other code, of the archive or of the model's library")
    if origin.machine != here.machine:
        found.append(f"was built on {origin.machine}, but a worker runs on {here.machine}")
    if origin.gate != here.gate:
        found.append("was gated with other settings")
    return found


def _obstacle(origin: Origin | None, here: Origin, on_cpu: bool) -> str | None:
    if origin is None:
        return f"the release that baked it did not note which model it is for. {_AGAIN}"
    if origin.fingerprint != here.fingerprint:
        return f"it may compute something else than this model. {_AGAIN}"
    if not on_cpu:
        return f"a GPU's engine holds only for the card, release and gate it was made for. {_AGAIN}"
    if origin.padding_unused and not here.padding_unused:
        return "it may rely on servetune.padding_unused. Set that again, or bake it anew."
    return None
