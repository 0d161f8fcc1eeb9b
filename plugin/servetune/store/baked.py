"""Engines inside an archive: a read-only store of the same format, with no samples."""

from __future__ import annotations

from pathlib import Path

from servetune.store import heirs
from servetune.store.blobs import FolderBlobs
from servetune.store.documents import Documents, encode
from servetune.store.manifests import Current, Engine
from servetune.store.records import Ledger
from servetune.store.target import TargetStore

FOLDER = "servetune-baked"
ADDED = (FOLDER, "venv", "__pycache__")
"""What a served model's folder holds beside the user's own files. `venv` is TorchServe's."""


def open_baked(model_dir: Path, target: str) -> TargetStore:
    """It has no `current` unless the archive was baked for this very target."""
    return TargetStore(Documents(FolderBlobs(model_dir / FOLDER, remote=False)), target)


def baked_files(target: str, store: TargetStore, engine: Engine) -> dict[str, bytes | Path]:
    """What to add to an archive, by path. Raises Damaged."""
    served = {route.signature.id for route in engine.routes}
    attempts = {
        signature: attempt.but(export=None, pending=(), outcome="kept", reason="It was baked in.")
        for signature, attempt in store.ledger().attempts.items()
        if signature in served
    }
    pin = (store.current() or Current()).pin
    files: dict[str, bytes | Path] = {
        "current.json": encode(Current(published=engine.id, engines=(engine,), pin=pin)),
        "ledger.json": encode(Ledger(attempts=attempts)),
    }
    if heir := heirs.heir_of(store):
        files[heirs.FILE] = encode(heir)
    for artifact in (route.artifact for route in engine.routes):
        folder = store.fetch(artifact)
        files |= {f"files/{artifact.id}/{name}": folder / name for name in artifact.files}
    return {f"{FOLDER}/{target}/{name}": content for name, content in files.items()}


def seed(store: TargetStore, baked: TargetStore) -> None:
    """Publish the baked engine in a store that has decided nothing, so that it can be overruled."""
    given = baked.current()
    if given is None or not (store.current() or Current()).is_blank():
        return
    for route in given.engines[0].routes:
        store.put_artifact(baked.fetch(route.artifact), route.artifact)
    attempts = baked.ledger().attempts
    store.record(lambda ledger: ledger.but(attempts=attempts | ledger.attempts))
    changes = {"published": given.published, "engines": given.engines, "pin": given.pin}
    store.change(lambda current: current.but(**changes) if current.is_blank() else current)
    store.note(f"Engine {given.published} was taken from the archive.")
