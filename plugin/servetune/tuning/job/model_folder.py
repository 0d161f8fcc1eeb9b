"""The builder's private copy of the model's folder: from the worker's, or through the store."""

from __future__ import annotations

import os
import shutil
import sys
import tarfile
from pathlib import Path

from servetune.policy import Job
from servetune.store.baked import ADDED
from servetune.store.target import TargetStore
from servetune.versions import extract_files

_PACKED = "model.tar"


def enter(job: Job, store: TargetStore, folder: Path) -> None:
    """Make the copy, and work and import there. Installed requirements are used where they are."""
    source = Path(job.model_dir)
    if job.archive:
        with tarfile.open(store.fetch(job.archive) / _PACKED) as tar:
            extract_files(tar, folder)
    elif not job.model_dir:
        folder.mkdir(parents=True)
    else:
        shutil.copytree(
            source,
            folder,
            ignore=lambda at, _: ADDED if Path(at) == source else (),
            ignore_dangling_symlinks=True,
        )
    own = [folder if Path(p).resolve() == source.resolve() else p for p in job.python_path if p]
    sys.path[:] = dict.fromkeys(map(str, [*own, folder, *sys.path[1:]]))
    os.chdir(folder)


def pack(source: Path, artifact: Path) -> None:
    artifact.mkdir(parents=True)
    with tarfile.open(artifact / _PACKED, "w", dereference=True) as tar:
        for path in sorted(source.iterdir()):
            if path.name not in ADDED and path.exists():
                tar.add(path, path.name)
