"""The builder's private copy of the model's folder: from the worker's, or through the store."""

from __future__ import annotations

import shutil
import tarfile
from pathlib import Path

from servetune.store.baked import ADDED

_PACKED = "model.tar"


def copy(source: Path, folder: Path) -> None:
    """The archive's requirements are left out, and used where TorchServe installed them."""
    shutil.copytree(
        source,
        folder,
        ignore=lambda at, _: ADDED if Path(at) == source else (),
        ignore_dangling_symlinks=True,
    )


def pack(source: Path, artifact: Path) -> None:
    artifact.mkdir(parents=True)
    with tarfile.open(artifact / _PACKED, "w", dereference=True) as tar:
        for path in sorted(source.iterdir()):
            if path.name not in ADDED and path.exists():
                tar.add(path, path.name)


def unpack(artifact: Path, folder: Path) -> None:
    with tarfile.open(artifact / _PACKED) as tar:
        tar.extractall(folder, filter="data")
