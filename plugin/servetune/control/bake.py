"""An archive that carries its engine."""

from __future__ import annotations

import io
from functools import partial
from pathlib import Path

from servetune.control.status import Served, one_version
from servetune.errors import Conflict, ServeTuneError
from servetune.hosts.torchserve.archive_forms import Member, read_archive, write_archive
from servetune.hosts.torchserve.archives import check_paths, wrap_members
from servetune.store.baked import ADDED, baked_files
from servetune.store.manifests import Current
from servetune.store.store import Home


def bake(model: str, output: Path, archive: Path | None = None, home: Home | None = None) -> str:
    """Write the served archive, with the engine of each kind of hardware that serves it."""
    served = one_version(model, home)
    mode = served.heartbeats[-1].mode
    files: dict[str, bytes | Path] = {}
    engines = []
    for name, target in served.targets.items():
        if engine := (target.current() or Current()).serving(mode):
            files |= baked_files(name, target, engine)
            hardware = next(w.hardware for w in served.heartbeats if w.target == name)
            engines.append(f"engine {engine.id} for {hardware}")
    if not engines:
        raise Conflict(f"No engine serves {model}, so there is none to bake in. {_why(served)}")
    source = archive or _served_folder(served)
    check_paths(source, output)
    notes: list[str] = []
    with read_archive(source, set(ADDED)) as members:
        added = {name: _member(content) for name, content in files.items()}
        write_archive(output, wrap_members(source, members, {}, notes) | added)
    return "\nNote: ".join([f"Wrote {output} with {' and '.join(engines)}.", *notes])


def _why(served: Served) -> str:
    return str(served.status()["why"])


def _served_folder(served: Served) -> Path:
    for worker in served.heartbeats:
        if worker.process.alive() and worker.model_dir:
            return Path(worker.model_dir).resolve()
    raise ServeTuneError(
        f"No worker of {served.model.name} runs on this machine, so its files are not here. "
        "Name the wrapped archive that is served with --archive."
    )


def _member(content: bytes | Path) -> Member:
    if isinstance(content, bytes):
        return Member.of(content)
    return Member(content.stat().st_size, partial(io.FileIO, content))
