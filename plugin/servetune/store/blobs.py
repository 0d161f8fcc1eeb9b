"""The small interface behind which a store stands, and its implementation in a folder."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

import psutil
from filelock import FileLock

_INCOMING = ".incoming"
_ABANDONED = 600  # seconds after which an unfinished file has lost its writer
_NETWORKED = ("nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "beegfs", "fuse.")
_READERS = 12

K = TypeVar("K")
V = TypeVar("V")


class Stored(NamedTuple):
    key: str
    size: int
    written: float


class Blobs(Protocol):
    """Bytes under keys such as `models/a/b.json`. A write is seen whole or not at all.

    Every method raises OSError when the store cannot be reached.
    """

    remote: bool
    """Whether each call crosses a network."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def swap(self, key: str, expected: bytes | None, data: bytes) -> bool:
        """Write `data` only if the key still holds `expected`, None meaning nothing."""

    def names(self, prefix: str) -> list[str]:
        """The names directly below a prefix."""

    def walk(self, prefix: str) -> list[Stored]:
        """Every key below a prefix."""

    def delete(self, key: str) -> None: ...

    def clear(self, prefix: str) -> None:
        """Delete every key below a prefix."""
        for stored in self.walk(prefix):
            self.delete(stored.key)

    def upload(self, key: str, source: Path) -> None: ...

    def download(self, key: str, target: Path) -> None:
        """Writes nothing if the key is missing."""

    def folder(self, prefix: str) -> Path | None:
        """Where the prefix lies on this machine's own disk, if it does. Not to be written to."""
        return None

    def sweep(self) -> None:
        """Remove what killed writers left some time ago."""

    def shred(self, prefix: str) -> None:
        """Remove now whatever remains of overwritten, deleted and unfinished keys of a prefix."""


class FolderBlobs(Blobs):
    """Folders and files are private to the user."""

    def __init__(self, root: Path, remote: bool | None = None) -> None:
        self.root = root
        self.remote = _is_networked(root) if remote is None else remote

    def get(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except FileNotFoundError:
            return None

    def put(self, key: str, data: bytes) -> None:
        with self._writing(key, durable=False) as file:
            file.write(data)

    def swap(self, key: str, expected: bytes | None, data: bytes) -> bool:
        private_folder((self.root / key).parent)
        with FileLock(self.root / f"{key}.lock", timeout=30, mode=0o600):
            if self.get(key) != expected:
                return False
            with self._writing(key, durable=True) as file:
                file.write(data)
        return True

    def names(self, prefix: str) -> list[str]:
        try:
            return os.listdir(self.root / prefix)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def clear(self, prefix: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.root / prefix)

    def upload(self, key: str, source: Path) -> None:
        with source.open("rb") as reader, self._writing(key, durable=True) as file:
            shutil.copyfileobj(reader, file, 2**22)

    def download(self, key: str, target: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(self.root / key, target)

    def folder(self, prefix: str) -> Path | None:
        return None if self.remote else self.root / prefix

    def walk(self, prefix: str) -> list[Stored]:
        found = []
        for folder, _, names in os.walk(self.root / prefix):
            at = Path(folder).relative_to(self.root).as_posix()
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(os.path.join(folder, name))
                    found.append(Stored(f"{at}/{name}", status.st_size, status.st_mtime))
        return found

    def sweep(self) -> None:
        for name in self.names(_INCOMING):
            with contextlib.suppress(FileNotFoundError):
                path = self.root / _INCOMING / name
                if path.stat().st_mtime < time.time() - _ABANDONED:
                    path.unlink()

    def shred(self, prefix: str) -> None:
        """An unfinished file does not tell its key, so all go that no writer has locked."""
        for name in self.names(_INCOMING):
            path = self.root / _INCOMING / name
            with contextlib.suppress(FileNotFoundError, BlockingIOError), path.open("r+b") as file:
                if file.read(1):  # an empty one may be about to be locked
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()

    @contextlib.contextmanager
    def _writing(self, key: str, durable: bool) -> Iterator[BinaryIO]:
        target = self.root / key
        private_folder(target.parent)
        descriptor, name = tempfile.mkstemp(dir=private_folder(self.root / _INCOMING))
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing a twin flushes the file to a server, and keeps the lock until it is renamed.
            with open(os.dup(descriptor), "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(descriptor)
            os.replace(name, target)
        except BaseException:
            Path(name).unlink(missing_ok=True)
            raise
        finally:
            os.close(descriptor)


def read_all(blobs: Blobs, read: Callable[[K], V], keys: Iterable[K]) -> Iterator[V]:
    """In order, and several at a time where each read waits for a network."""
    if not blobs.remote:
        yield from map(read, keys)
        return
    with ThreadPoolExecutor(_READERS) as pool:
        yield from pool.map(read, keys)


def usage(blobs: Blobs, prefix: str) -> tuple[int, float]:
    """The bytes below a prefix, and the time of the latest write there."""
    found = blobs.walk(prefix)
    return sum(each.size for each in found), max((each.written for each in found), default=0.0)


def _is_networked(path: Path) -> bool:
    with contextlib.suppress(OSError):
        real = Path(os.path.realpath(path))
        mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
        mounts.sort(key=lambda mount: len(mount.mountpoint))
        return bool(mounts) and mounts[-1].fstype.startswith(_NETWORKED)
    return False


def private_folder(path: Path) -> Path:
    """Make a folder and its missing parents, each readable by this user alone."""
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path
