"""Opening a store, and where everything lies in it."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple, Union
from urllib.parse import quote, unquote

import platformdirs

from servetune.data import digest
from servetune.errors import StoreError
from servetune.store.blobs import Blobs, FolderBlobs, private_folder, read_all
from servetune.store.documents import Documents
from servetune.store.records import Elsewhere, Heartbeat
from servetune.store.s3 import S3Blobs
from servetune.store.target import TargetStore
from servetune.store.traffic import TrafficStore

Home = Union[Path, str]
"""A folder, or an s3:// URL."""


class Pace(NamedTuple):
    """How often a worker turns to the store, in seconds, whatever the number of workers."""

    poll: float
    """For how long `current`, the ledger and the lease are taken to be unchanged."""
    beat: float
    """Between heartbeats that differ only in their counters."""
    counts: float
    status: float
    listing: float
    per_sample: float
    """Of the time between two listings: a long one costs more, and tells less."""


LOCAL = Pace(poll=0, beat=0, counts=5, status=5, listing=3, per_sample=1 / 1500)
REMOTE = Pace(poll=5, beat=10, counts=30, status=30, listing=5, per_sample=1 / 15)


def usual_home() -> Path:
    return platformdirs.user_state_path("servetune")


def default_home() -> Home:
    return os.environ.get("SERVETUNE_HOME", "").strip() or usual_home()


class Store:
    """Opening a store writes nothing. One that is `polled` may be seconds behind, if remote."""

    def __init__(self, home: Home | None = None, *, polled: bool = False) -> None:
        home = home or default_home()
        scheme, is_url, rest = str(home).partition("://")
        blobs: Blobs
        if not is_url:
            self.home: Home = Path(home).expanduser().absolute()
            blobs = FolderBlobs(Path(self.home))
        elif scheme.lower() == "s3" and rest.strip("/"):
            self.home = f"s3://{rest.strip('/')}"
            blobs = S3Blobs(self.home)
        else:
            raise StoreError(f"The store is {home} but should be a folder or s3://BUCKET/PREFIX.")
        self.pace = REMOTE if blobs.remote else LOCAL
        self.documents = Documents(blobs, self.pace.poll if polled else 0.0)
        cache = os.environ.get("SERVETUNE_CACHE") or platformdirs.user_cache_path("servetune")
        self.local = blobs.folder(".local") or Path(cache).expanduser() / digest(str(self.home))

    def models(self) -> list[str]:
        self.documents.check()
        return sorted(map(unquote, self.documents.blobs.names("models")))

    def model(self, name: str) -> ModelStore:
        return ModelStore(self, name)

    def keeper_of(self, name: str) -> Store:
        """This store, or the one that the model's `store` setting names."""
        other = self.documents.read(f"{self.model(name).prefix}/elsewhere.json", Elsewhere)
        return Store(other.home) if other else self

    def point_to(self, name: str, keeper: Store) -> None:
        """Let the commands on this machine find a model that is kept in another store."""
        key = f"{self.model(name).prefix}/elsewhere.json"
        if keeper.home != self.home:
            self.documents.write(key, Elsewhere(home=str(keeper.home)))
        elif self.documents.blobs.get(key) is not None:
            self.documents.writable().delete(key)

    def scratch(self, *parts: str) -> Path:
        """A private folder for what concerns this machine alone: logs, locks, work in progress."""
        self.documents.writable()
        return private_folder(self.local.joinpath(*parts))


class ModelStore:
    """All that belongs to one registered name, whatever its version."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.folder = quote(name, safe="").replace(".", "%2E")
        self.prefix = f"models/{self.folder}"
        self._documents = store.documents

    def signatures(self) -> list[str]:
        return sorted(self._documents.blobs.names(f"{self.prefix}/traffic"))

    def traffic(self, signature: str) -> TrafficStore:
        return TrafficStore(self._documents, f"{self.prefix}/traffic/{signature}")

    def targets(self) -> list[str]:
        return sorted(self._documents.blobs.names(f"{self.prefix}/targets"))

    def target(self, target: str) -> TargetStore:
        return TargetStore(self._documents, f"{self.prefix}/targets/{target}", self.local("cache"))

    def local(self, kind: str) -> Path:
        """The model's `cache`, `work`, `logs` or `purged` on this machine, there or not."""
        return self.store.local / kind / self.folder

    def work_folder(self, target: str) -> Path:
        """Where a builder keeps its copy of the model and its unfinished files."""
        return self.store.scratch("work", self.folder) / target

    def log_path(self, target: str | None) -> Path:
        """With no target, it is for the workers that could not tell theirs."""
        return self.local("logs") / f"{target or 'workers'}.log"

    def log_file(self, target: str | None) -> Path:
        """The same, with its folder made."""
        return self.store.scratch("logs", self.folder) / self.log_path(target).name

    def heartbeats(self, replica: str | None = None) -> list[Heartbeat]:
        """Of living and dead workers, the oldest first: of one replica, or of all."""
        prefix = f"{self.prefix}/workers" + (f"/{replica}" if replica else "")
        keys = [stored.key for stored in self._documents.blobs.walk(prefix)]
        found = read_all(self._documents.blobs, partial(self._documents.read, kind=Heartbeat), keys)
        return sorted(filter(None, found), key=lambda heartbeat: heartbeat.started)

    def beat(self, heartbeat: Heartbeat) -> None:
        self._documents.write(self._key_of(heartbeat), heartbeat)

    def forget(self, worker: Heartbeat) -> None:
        blobs, key = self._documents.writable(), self._key_of(worker)
        blobs.delete(key)
        if folder := blobs.folder(key.rpartition("/")[0]):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _key_of(self, worker: Heartbeat) -> str:
        return f"{self.prefix}/workers/{worker.replica}/{worker.id}.json"
