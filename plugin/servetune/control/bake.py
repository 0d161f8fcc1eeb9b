"""An archive that carries its engine."""

from __future__ import annotations

from pathlib import Path

from servetune.control.status import Served, one_version
from servetune.errors import Conflict, ServeTuneError
from servetune.hosts.torchserve.archive_forms import Member
from servetune.hosts.torchserve.archives import wrap_archive
from servetune.store.baked import baked_files
from servetune.store.manifests import Current
from servetune.store.store import Home


def bake(model: str, output: Path, archive: Path | None = None, home: Home | None = None) -> str:
    """Write the served archive, with the engine of each kind of hardware that serves it."""
    served = one_version(model, home)
    baked, engines = engine_files(served)
    if not engines:
        why = served.status()["why"]
        raise Conflict(f"No engine serves {model}, so there is none to bake in. {why}")
    notes = wrap_archive(archive or _served_folder(served), output, baked=baked)
    return "\nNote: ".join([f"Wrote {output} with {' and '.join(engines)}.", *notes])


def engine_files(served: Served) -> tuple[dict[str, Member], list[str]]:
    """What to add to an archive, and a phrase for each engine in that."""
    files: dict[str, bytes | Path] = {}
    engines = []
    for name, target in served.targets.items():
        current = target.current() or Current()
        serving = served.serving(name, current)
        if engine := current.engine(next((each.id for each in serving.values()), None)):
            routes = (r for r in engine.routes if any(r in e.routes for e in serving.values()))
            origins = (w.origin for w in served.heartbeats if w.target == name and w.origin)
            files |= baked_files(
                name, target, engine.but(routes=tuple(routes)), next(origins, None)
            )
            engines += [f"engine {engine.id} for {hardware}" for hardware in serving]
    return {name: Member.of(content) for name, content in files.items()}, engines


def _served_folder(served: Served) -> Path:
    for worker in served.heartbeats:
        if worker.process.alive() and worker.model_dir:
            return Path(worker.model_dir).resolve()
    raise ServeTuneError(
        f"No worker of {served.model.name} runs on this machine, so its files are not here. "
        "Name the wrapped archive that is served with --archive."
    )
