"""Where everything lies in the store."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote, unquote

import platformdirs

from servetune.store.blobs import FolderBlobs, private_folder
from servetune.store.documents import Documents
from servetune.store.records import Heartbeat
from servetune.store.target import TargetStore
from servetune.store.traffic import TrafficStore


def default_home() -> Path:
    home = os.environ.get("SERVETUNE_HOME")
    return Path(home).expanduser().absolute() if home else platformdirs.user_state_path("servetune")


class Store:
    """Opening a store writes nothing."""

    def __init__(self, home: Path | None = None) -> None:
        self.home = home or default_home()
        self.documents = Documents(FolderBlobs(self.home))

    def models(self) -> list[str]:
        self.documents.check()
        return sorted(map(unquote, self.documents.blobs.list("models")))

    def model(self, name: str) -> ModelStore:
        return ModelStore(self, name)

    def scratch(self, *parts: str) -> Path:
        """A private folder for what concerns this machine alone: logs, locks, work in progress."""
        self.documents.writable()
        return private_folder(self.home.joinpath(".local", *parts))


class ModelStore:
    """All that belongs to one registered name, whatever its version."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.folder = quote(name, safe="").replace(".", "%2E")
        self.prefix = f"models/{self.folder}"
        self._documents = store.documents

    def signatures(self) -> list[str]:
        return sorted(self._documents.blobs.list(f"{self.prefix}/traffic"))

    def traffic(self, signature: str) -> TrafficStore:
        return TrafficStore(self._documents, f"{self.prefix}/traffic/{signature}")

    def targets(self) -> list[str]:
        return sorted(self._documents.blobs.list(f"{self.prefix}/targets"))

    def target(self, target: str) -> TargetStore:
        return TargetStore(self._documents, f"{self.prefix}/targets/{target}")

    def work_folder(self, target: str) -> Path:
        """Where a builder keeps its copy of the model and its unfinished files."""
        return self.store.scratch("work", self.folder) / target

    def log_file(self, target: str) -> Path:
        return self.store.scratch("logs", self.folder) / f"{target}.log"

    def heartbeats(self) -> list[Heartbeat]:
        """Of living and dead workers, the oldest first."""
        prefix = f"{self.prefix}/workers"
        names = self._documents.blobs.list(prefix)
        found = (self._documents.read(f"{prefix}/{name}", Heartbeat) for name in names)
        return sorted(filter(None, found), key=lambda heartbeat: heartbeat.started)

    def beat(self, heartbeat: Heartbeat) -> None:
        self._documents.write(f"{self.prefix}/workers/{heartbeat.id}.json", heartbeat)

    def forget(self, worker: str) -> None:
        self._documents.writable().delete(f"{self.prefix}/workers/{worker}.json")
