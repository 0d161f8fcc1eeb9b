"""The small interface behind which a store stands, and its implementation in a folder."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

from filelock import FileLock

_INCOMING = ".incoming"
_ABANDONED = 600  # seconds after which an unfinished file has lost its writer


class Blobs(Protocol):
    """Bytes under keys such as `models/a/b.json`. A write is seen whole or not at all.

    Every method raises OSError when the store cannot be reached.
    """

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def swap(self, key: str, expected: bytes | None, data: bytes) -> bool:
        """Write `data` only if the key still holds `expected`, None meaning nothing."""

    def list(self, prefix: str) -> list[str]:
        """The names directly below a prefix."""

    def delete(self, key: str) -> None:
        """Delete a key and all below it."""

    def upload(self, key: str, source: Path) -> None: ...

    def local(self, prefix: str) -> Path:
        """A folder on this machine that holds what is below the prefix. Not to be written to."""

    def usage(self, prefix: str) -> tuple[int, float]:
        """The bytes below a prefix, and the time of the latest write there."""

    def sweep(self) -> None:
        """Remove what killed writers have left."""


class FolderBlobs:
    """See `Blobs`. Folders and files are private to the user."""

    def __init__(self, root: Path) -> None:
        self.root = root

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

    def list(self, prefix: str) -> list[str]:
        try:
            return os.listdir(self.root / prefix)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def delete(self, key: str) -> None:
        path = self.root / key
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def upload(self, key: str, source: Path) -> None:
        with source.open("rb") as reader, self._writing(key, durable=True) as file:
            shutil.copyfileobj(reader, file, 2**22)

    def local(self, prefix: str) -> Path:
        return self.root / prefix

    def usage(self, prefix: str) -> tuple[int, float]:
        size, latest = 0, 0.0
        for folder, _, names in os.walk(self.root / prefix):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(os.path.join(folder, name))
                    size, latest = size + status.st_size, max(latest, status.st_mtime)
        return size, latest

    def sweep(self) -> None:
        for name in self.list(_INCOMING):
            with contextlib.suppress(FileNotFoundError):
                path = self.root / _INCOMING / name
                if path.stat().st_mtime < time.time() - _ABANDONED:
                    path.unlink()

    @contextlib.contextmanager
    def _writing(self, key: str, durable: bool) -> Iterator[BinaryIO]:
        target = self.root / key
        private_folder(target.parent)
        descriptor, name = tempfile.mkstemp(dir=private_folder(self.root / _INCOMING))
        try:
            with open(descriptor, "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(descriptor)
            os.replace(name, target)
        except BaseException:
            Path(name).unlink(missing_ok=True)
            raise


def private_folder(path: Path) -> Path:
    """Make a folder and its missing parents, each readable by this user alone."""
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path
