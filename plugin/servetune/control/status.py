"""Finding a model in the store by the name that an operator gives, and its status."""

from __future__ import annotations

from typing import Any, NamedTuple

from servetune.errors import Conflict, UnknownModel, did_you_mean
from servetune.store.manifests import Current, Engine
from servetune.store.records import Heartbeat
from servetune.store.status import describe_workers
from servetune.store.store import Home, ModelStore, Store
from servetune.store.target import TargetStore


class Served(NamedTuple):
    """One version of a model: its living workers, or else the last one that there was."""

    model: ModelStore
    heartbeats: list[Heartbeat]

    @property
    def version(self) -> str:
        return self.heartbeats[-1].version

    @property
    def targets(self) -> dict[str, TargetStore]:
        """More than one if the workers run on different hardware."""
        names = filter(None, (heartbeat.target for heartbeat in self.heartbeats))
        return {name: self.model.target(name) for name in names}

    def serving(self, target: str, current: Current) -> dict[str, Engine]:
        """What a target's workers are to serve, by their hardware. The engines have one id."""
        workers = {w.hardware: w.mode for w in self.heartbeats if w.target == target}
        seen = {key: current.seen_by(key).serving(mode) for key, mode in workers.items()}
        return {hardware: engine for hardware, engine in seen.items() if engine}

    def status(self) -> dict[str, Any]:
        ordered = sorted(self.heartbeats, key=lambda heartbeat: heartbeat.target is not None)
        lead = ordered[-1].target
        return describe_workers(self.model.name, ordered, self.targets[lead] if lead else None)


def versions_of(spec: str, home: Home | None = None) -> list[Served]:
    """The versions that NAME or NAME/VERSION names, the newest last. Raises UnknownModel.

    Versions that have stopped are left out if any is running.
    """
    name, _, version = spec.partition("/")
    store = Store(home).keeper_of(name)
    known = store.models()
    heartbeats = store.model(name).heartbeats() if name in known else []
    if not heartbeats:
        hint = did_you_mean(name, set(known) - {name}, cutoff=0.6)
        hint = hint or "Serve a wrapped archive under that name, with the same SERVETUNE_HOME."
        raise UnknownModel(f"The store at {store.home} has no model {name!r}. {hint}")
    chosen = [heartbeat for heartbeat in heartbeats if version in ("", heartbeat.version)]
    if not chosen:
        versions = ", ".join(dict.fromkeys(heartbeat.version for heartbeat in heartbeats))
        raise UnknownModel(f"Model {name!r} has no version {version!r}. Use one of: {versions}.")
    by_version: dict[str, list[Heartbeat]] = {}
    for heartbeat in [heartbeat for heartbeat in chosen if heartbeat.alive()] or chosen[-1:]:
        by_version.setdefault(heartbeat.version, []).append(heartbeat)
    return [Served(store.model(name), workers) for workers in by_version.values()]


def one_version(spec: str, home: Home | None = None) -> Served:
    """Raises Conflict rather than guess which of two running versions is meant."""
    found = versions_of(spec, home)
    if len(found) > 1:
        choices = " or ".join(f"{served.model.name}/{served.version}" for served in found)
        raise Conflict(f"{len(found)} versions of {spec} are running. Name one: {choices}.")
    return found[0]


def model_status(model: str, home: Home | None = None) -> dict[str, Any]:
    """The status of NAME/VERSION, or of the version of NAME that started last."""
    found = versions_of(model, home)
    return found[-1].status() | {"versions": [served.version for served in found]}


def all_statuses(home: Home | None = None) -> list[dict[str, Any]]:
    store = Store(home)
    names = [name for name in store.models() if store.keeper_of(name).model(name).heartbeats()]
    return [served.status() for name in names for served in versions_of(name, home)]
