"""The engines of one target: a fingerprint, on one kind of hardware, under one gate."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from servetune.data import digest
from servetune.errors import Conflict, Damaged, Unfamiliar
from servetune.machine import Process
from servetune.store.blobs import private_folder
from servetune.store.documents import Documents, Register
from servetune.store.manifests import Artifact, Ban, Current
from servetune.store.records import Lease, Ledger

_CACHED = 8
_DISMISSED = "dismissed:"


class TargetStore:
    def __init__(self, documents: Documents, prefix: str, cache: Path | None = None) -> None:
        """`cache` is the folder for copies of artifacts that are not on this machine's disk."""
        self.documents, self.prefix, self._cache = documents, prefix, cache
        # An unknown field of a route may be a guard, without which its answers are wrong.
        self._current = Register(documents, f"{prefix}/current.json", Current, vital=("engines",))
        self._ledger = Register(documents, f"{prefix}/ledger.json", Ledger)
        self._lease = Register(documents, f"{prefix}/lease.json", Lease)

    def check(self) -> None:
        """Raises Unfamiliar if a document holds what this release would lose by changing it."""
        for register in (self._current, self._ledger, self._lease):
            with contextlib.suppress(Damaged):
                register.read(whole=True)

    def current(self) -> Current | None:
        """None if nothing was ever decided. Raises Damaged or Unfamiliar."""
        return self._current.read()

    def change(self, change: Callable[[Current], Current], *, repair: bool = False) -> Current:
        """Write the next version of `current`."""

        def numbered(before: Current | None) -> Current:
            before = before or Current()
            after = change(before)
            return before if after == before else after.but(number=before.number + 1)

        return self._current.update(numbered, repair=repair)

    def ban(self, ban: Ban) -> None:
        """Take an engine out of service on every worker."""
        self.change(lambda current: current.banning(ban))
        self.note(f"Engine {ban.engine} is out of service: {ban.reason}")

    def ledger(self) -> Ledger:
        with contextlib.suppress(Damaged, Unfamiliar):
            return self._ledger.read() or Ledger()
        return Ledger()

    def record(self, change: Callable[[Ledger], Ledger]) -> Ledger:
        return self._ledger.update(lambda ledger: change(ledger or Ledger()), repair=True)

    def note(self, what: str) -> None:
        with contextlib.suppress(Unfamiliar):  # what is noted has happened all the same
            self.record(lambda ledger: ledger.noting(what))

    def builder(self) -> Lease | None:
        """The lease, if a living builder holds it."""
        with contextlib.suppress(Damaged, Unfamiliar):
            if (lease := self._lease.read()) and lease.alive():
                return lease
        return None

    def is_idle_since(self, runs: int) -> bool:
        """Whether no builder is at work, or has been since the ledger had `runs`: read afresh."""
        if self.builder():
            return False
        for name in ("lease", "ledger"):
            self.documents.changed(f"{self.prefix}/{name}.json")
        self.check()
        return self.builder() is None and self.ledger().runs == runs

    def hold(self, lease: Lease, *, inherit: bool = False) -> None:
        """Take, renew or release the lease. Raises Conflict if another builder has it.

        With `inherit`, it is taken from whoever holds it for the same job.
        """

        def take(held: Lease | None) -> Lease:
            inherited = inherit and held and held.job == lease.job
            if held and held.token != lease.token and held.alive() and not inherited:
                raise Conflict(f"Builder {held.process.pid} on {held.process.host} is at work.")
            return lease

        self._lease.update(take, repair=True)

    def dismiss_builder(self) -> None:
        """Take the right to publish from whoever has it. A builder that sees this ends."""

        def dismissing(current: Current) -> Current:
            token = current.builder
            return current.but(builder=token and _DISMISSED + token.removeprefix(_DISMISSED))

        self.change(dismissing, repair=True)

    def is_dismissed(self, lease: Lease) -> bool:
        with contextlib.suppress(Damaged):
            return (self.current() or Current()).builder == _DISMISSED + lease.token
        return False

    def forget_stage(self) -> None:
        """The last stage of a builder that has gone may name a signature's inputs."""
        gone = Lease(process=Process.current(), seen=0, token="", trigger="", released=True)
        self._lease.update(lambda held: held if held and held.alive() else gone, repair=True)

    def mark_worded(self, signature: str) -> None:
        """Note that a signature has words of requests, as all that is built for it will."""
        key = f"{self.prefix}/worded/{signature}"
        if self.documents.poll(key) is None:
            self.documents.writable().put(key, b"")
            self.documents.changed(key)

    def worded(self) -> set[str]:
        return set(self.documents.blobs.names(f"{self.prefix}/worded"))

    def unmark_worded(self) -> None:
        self.documents.writable().clear(f"{self.prefix}/worded")

    def put_artifact(self, folder: Path, artifact: Artifact | None = None) -> Artifact:
        artifact = artifact or describe_artifact(folder)
        blobs = self.documents.writable()
        for name in artifact.files:
            blobs.upload(f"{self.prefix}/files/{artifact.id}/{name}", folder / name)
        return artifact

    def fetch(self, artifact: Artifact) -> Path:
        """The artifact's folder on this machine, verified. Raises Damaged."""
        blobs, prefix = self.documents.blobs, f"{self.prefix}/files/{artifact.id}"
        own = blobs.folder(prefix)
        folder = own or self._cached(artifact)
        for name, checksum in artifact.files.items():
            if _holds(folder / name, checksum):
                continue
            if own is None:
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    blobs.download(f"{prefix}/{name}", Path(scratch, name))
                    if _holds(Path(scratch, name), checksum):
                        os.replace(Path(scratch, name), folder / name)
                        continue
            raise Damaged(f"The stored file {name} of {artifact.id} is missing or damaged.")
        return folder

    def _cached(self, artifact: Artifact) -> Path:
        """The artifact's place in the cache, from which the least recently used make room."""
        assert self._cache is not None
        folder = private_folder(self._cache / artifact.id)
        os.utime(folder)
        with contextlib.suppress(FileNotFoundError):  # another worker is making room too
            for old in sorted(self._cache.iterdir(), key=os.path.getmtime)[:-_CACHED]:
                shutil.rmtree(old)
        return folder

    def artifacts(self) -> list[str]:
        return self.documents.blobs.names(f"{self.prefix}/files")

    def wanted_artifacts(self) -> set[str]:
        """Those that a document names. Raises Damaged or Unfamiliar if that cannot be told."""
        self.check()
        current, ledger = self.current() or Current(), self.ledger()
        attempts = [a for by in (ledger.attempts, *ledger.shelved.values()) for a in by.values()]
        routes = [route for engine in current.engines for route in engine.routes]
        routes += [pending.route for attempt in attempts for pending in attempt.pending]
        exports = [attempt.export.artifact for attempt in attempts if attempt.export]
        return {a.id for a in (ledger.archive, *exports, *(r.artifact for r in routes)) if a}

    def delete_artifact(self, artifact: str) -> None:
        self.documents.writable().clear(f"{self.prefix}/files/{artifact}")


def describe_artifact(folder: Path) -> Artifact:
    paths = sorted(path for path in folder.iterdir() if path.is_file())
    files = {path.name: _sha256(path) for path in paths}
    return Artifact(id=digest(files), files=files, size=sum(p.stat().st_size for p in paths))


def _holds(path: Path, checksum: str) -> bool:
    return path.is_file() and _sha256(path) == checksum


def _sha256(path: Path) -> str:
    found = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**18):
            found.update(block)
    return found.hexdigest()
