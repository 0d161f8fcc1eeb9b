"""Engines inside an archive: a read-only store of the same format, with no samples."""

from __future__ import annotations

import contextlib
from pathlib import Path

from servetune.errors import Damaged
from servetune.store import heirs
from servetune.store.blobs import FolderBlobs
from servetune.store.documents import Documents, encode
from servetune.store.manifests import Current, Engine
from servetune.store.records import Ledger, Origin
from servetune.store.target import TargetStore

FOLDER = "servetune-baked"
ADDED = (FOLDER, "venv", "__pycache__")
"""What a served model's folder holds beside the user's own files. `venv` is TorchServe's."""


def open_baked(model_dir: Path, target: str) -> TargetStore:
    """It has no `current` unless the archive was baked for this very target."""
    return TargetStore(Documents(FolderBlobs(model_dir / FOLDER, remote=False)), target)


def baked_targets(model_dir: Path) -> list[str]:
    return sorted(path.parent.name for path in model_dir.glob(f"{FOLDER}/*/current.json"))


def origin_of(baked: TargetStore) -> Origin | None:
    return baked.documents.read(f"{baked.prefix}/origin.json", Origin)


def baked_files(
    target: str, store: TargetStore, engine: Engine, origin: Origin | None = None
) -> dict[str, bytes | Path]:
    """What to add to an archive, by path. Raises Damaged."""
    current, ledger = store.current() or Current(), store.ledger()
    attempts = {
        signature: attempt.but(
            export=None,
            pending=(),
            outcome="kept",
            reason="It was baked in.",
            # What was undecided is built again, once live traffic has rows enough.
            scarce=attempt.scarce or max((p.evidence.rows for p in attempt.pending), default=None),
        )
        for signature, attempt in ledger.attempts.items()
        if engine.route(signature)
    }
    kept = Current(published=engine.id, engines=(engine,), pin=current.pin, release=current.release)
    files: dict[str, bytes | Path] = {
        "current.json": encode(kept),
        "ledger.json": encode(Ledger(attempts=attempts, hardware=ledger.hardware)),
    }
    if origin:
        files["origin.json"] = encode(origin)
    for artifact in (route.artifact for route in engine.routes):
        folder = store.fetch(artifact)
        files |= {f"files/{artifact.id}/{name}": folder / name for name in artifact.files}
    target = heirs.heir_of(store) or target
    return {f"{FOLDER}/{target}/{name}": content for name, content in files.items()}


def seed(store: TargetStore, baked: TargetStore) -> None:
    """Publish the baked engine in a store that has decided nothing, so that it can be overruled."""
    given = baked.current()
    if given is None or not (store.current() or Current()).is_blank():
        return
    for route in given.engines[0].routes:
        with contextlib.suppress(Damaged):  # the adopter finds that too, and bans the route
            store.put_artifact(baked.fetch(route.artifact), route.artifact)
    made = baked.ledger()
    store.record(
        lambda ledger: ledger.but(
            attempts=made.attempts | ledger.attempts, hardware=ledger.hardware or made.hardware
        )
    )
    changes = {"published": given.published, "engines": given.engines, "pin": given.pin}
    changes |= {"release": given.release} if given.release else {}
    store.change(lambda current: current.but(**changes) if current.is_blank() else current)
    store.note(f"Engine {given.published} was taken from the archive.")
