"""Reading and writing the three forms of a model archive: .mar, .tar.gz and folder."""

from __future__ import annotations

import gzip
import io
import os
import posixpath
import re
import shutil
import stat
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Literal, cast

from servetune.errors import ServeTuneError

MANIFEST = "MAR-INF/MANIFEST.json"
_CHUNK = 1 << 20
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


@dataclass(frozen=True)
class Member:
    """A file in an archive, to be streamed. `open` works while the archive is open."""

    size: int
    open: Callable[[], IO[bytes]]
    executable: bool = False
    deflated: bool = False

    @classmethod
    def of(cls, content: bytes | Path) -> Member:
        if isinstance(content, bytes):
            return cls(len(content), partial(io.BytesIO, content))
        facts = content.stat()
        return cls(facts.st_size, partial(io.FileIO, content), bool(facts.st_mode & 0o100))

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    @property
    def mode(self) -> int:
        return 0o755 if self.executable else 0o644


def form_of(target: Path) -> Literal["mar", "tgz", "folder"]:
    """The form that TorchServe expects under this name."""
    if target.name.endswith(".mar"):
        return "mar"
    if target.name.endswith((".tar.gz", ".tgz")):
        return "tgz"
    if target.suffix.lower() in (".mar", ".zip", ".tar", ".gz", ".tgz"):
        raise ServeTuneError(
            f"{target}: TorchServe does not load a file of this name. "
            "End it in .mar or .tar.gz, or leave the ending off for a folder."
        )
    return "folder"


def top_paths(source: Path) -> list[str]:
    """Those of a .tar.gz or a folder, to three levels at least. `read_archive` reports damage."""
    if source.is_dir():
        found = (path for levels in ("*", "*/*", "*/*/*") for path in source.glob(levels))
        return [path.relative_to(source).as_posix() for path in found]
    with suppress(*_DAMAGE), tarfile.open(source, "r:gz") as tar:
        return [posixpath.normpath(name) for name in tar.getnames()]
    return []


@contextmanager
def read_archive(
    source: Path, left_out: Collection[str] = (), *, flat: bool = False
) -> Iterator[dict[str, Member]]:
    """The files that TorchServe would unpack, by path. Damage found meanwhile is reported too.

    `left_out` names entries of its top folder. A `flat` one has no first folder to be dropped.
    """

    def kept(members: Iterator[tuple[str, Member]]) -> dict[str, Member]:
        return {name: member for name, member in members if name.split("/")[0] not in left_out}

    try:
        if source.is_dir():
            entries = list(source.iterdir())
            root = entries[0] if len(entries) == 1 and entries[0].is_dir() else source
            root = source if flat or root.name == "MAR-INF" else root
            yield dict(_folder_members(source, root, left_out))
            return
        with source.open("rb") as stream:
            gzipped = stream.read(2) == b"\x1f\x8b"
        if gzipped:
            with gzip.open(source) as plain, tarfile.open(fileobj=plain, mode="r:") as tar:
                members = kept(_tar_members(source, tar, flat))
                while plain.read(_CHUNK):  # The checksum is at the very end.
                    pass
                yield members
        else:
            with zipfile.ZipFile(source) as archive:
                yield kept(_zip_members(source, archive))
    except _DAMAGE as error:
        raise ServeTuneError(
            f"{source} is damaged, or is no .mar or .tar.gz archive ({error}). "
            "Copy it again, or make it again with torch-model-archiver."
        ) from None


def _inside(source: Path, path: str, subject: str) -> str:
    """`path` in its normal form, if it stays inside the archive's folder."""
    normal = posixpath.normpath(path)
    if re.match(r"[/\\]|[A-Za-z]:[/\\]", path) or ".." in re.split(r"[/\\]", normal):
        raise _leaves(source, subject)
    return normal


def _leaves(source: Path, subject: str) -> ServeTuneError:
    return ServeTuneError(
        f"{source}: {subject!r} leads out of the archive's folder, but every path and link must "
        "stay inside. Make the archive again with a copy of that file in it."
    )


def _no_file(source: Path, name: str) -> ServeTuneError:
    return ServeTuneError(
        f"{source}: {name!r} is neither a readable file nor a link to one. "
        "Make the archive again without it."
    )


def _zip_members(source: Path, archive: zipfile.ZipFile) -> Iterator[tuple[str, Member]]:
    for info in archive.infolist():
        name = _inside(source, info.filename, info.filename)
        mode = info.external_attr >> 16
        if info.flag_bits & 1 or info.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise _no_file(source, name)  # Encrypted, or packed in a way that Java cannot read.
        if stat.S_ISLNK(mode):
            link = archive.read(info).decode(errors="replace")
            _inside(source, posixpath.join(posixpath.dirname(name), link), name)
        if not info.is_dir():
            opener = partial(archive.open, info)
            yield name, Member(info.file_size, opener, bool(mode & 0o100), bool(info.compress_type))


def _tar_members(source: Path, tar: tarfile.TarFile, flat: bool) -> Iterator[tuple[str, Member]]:
    def unpacked(path: str, subject: str) -> str:  # TorchServe drops the first folder.
        whole = _inside(source, path, subject)
        return whole if flat else _inside(source, path.split("/", 1)[-1], subject)

    for info in tar.getmembers():
        name = unpacked(info.name, info.name)
        if info.issym():
            _inside(source, posixpath.join(posixpath.dirname(name), info.linkname), name)
        elif info.islnk():
            unpacked(info.linkname, name)
        if info.isdir():
            continue
        try:
            stream = tar.extractfile(info)
        except (KeyError, RecursionError):
            stream = None
        if stream is None:
            raise _no_file(source, name)
        size = info.size if info.isfile() else stream.seek(0, os.SEEK_END)
        opener = cast(Callable[[], IO[bytes]], partial(tar.extractfile, info))
        yield name, Member(size, opener, bool(info.mode & 0o100))


def _folder_members(
    source: Path, folder: Path, left_out: Collection[str] = (), above: tuple[Path, ...] = ()
) -> Iterator[tuple[str, Member]]:
    """`above` has the folders that lead to this one, from the archive's top."""
    way = (*above, folder)
    for path in sorted(p for p in folder.iterdir() if p.name not in left_out):
        name, real = path.relative_to(way[0]).as_posix(), os.path.realpath(path)
        if not Path(real).is_relative_to(source.resolve()):
            raise _leaves(source, name)
        if path.is_dir() and real not in map(os.path.realpath, way):
            yield from _folder_members(source, path, above=way)
        elif path.is_file():
            yield name, Member.of(path)
        else:
            raise _no_file(source, name)


def check_replaceable(target: Path) -> None:
    form = form_of(target)
    if target.is_dir() and not (form == "folder" and (target / MANIFEST).is_file()):
        raise ServeTuneError(
            f"{target} is a folder that holds no model archive, so it is not replaced. "
            f"Name the archive itself, such as {target / 'tuned.mar'}."
        )
    if target.is_file() and form == "folder":
        raise ServeTuneError(
            f"{target} is a file, but a name with no .mar or .tar.gz ending stands for a folder. "
            "Choose another name."
        )


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes `target` by rename if the block ends well."""
    check_replaceable(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    # TorchServe skips hidden folders when it loads a whole model store.
    with tempfile.TemporaryDirectory(prefix=".servetune-", dir=target.parent) as scratch:
        draft, old = Path(scratch, "new", target.name), Path(scratch, "old")
        draft.parent.mkdir()
        yield draft
        try:
            if target.is_dir():
                target.rename(old)
            draft.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def write_archive(target: Path, members: Mapping[str, Member], *, flat: bool = False) -> None:
    """Write `members` in the form that the name asks for, whole or not at all."""
    form = form_of(target)
    with replacing(target) as draft:
        if form == "tgz":
            _write_tar(draft, members, flat)
        else:
            (_write_zip if form == "mar" else _write_folder)(draft, members)


def _write_zip(target: Path, members: Mapping[str, Member]) -> None:
    with zipfile.ZipFile(target, "w") as archive:
        for name, member in members.items():
            info = zipfile.ZipInfo(name, time.localtime()[:6])
            info.file_size = member.size  # Decides whether the entry needs ZIP64.
            info.external_attr = (stat.S_IFREG | member.mode) << 16
            info.compress_type = zipfile.ZIP_DEFLATED if member.deflated else zipfile.ZIP_STORED
            with member.open() as stream, archive.open(info, "w") as output:
                shutil.copyfileobj(stream, output, _CHUNK)


def _write_tar(target: Path, members: Mapping[str, Member], flat: bool) -> None:
    root = "." if flat else re.sub(r"\.(tar\.gz|tgz)$", "", target.name).strip(".") or "model"
    with tarfile.open(target, "w:gz", compresslevel=1) as tar:
        for name, member in members.items():
            info = tarfile.TarInfo(f"{root}/{name}")
            info.size, info.mode, info.mtime = member.size, member.mode, int(time.time())
            with member.open() as stream:
                tar.addfile(info, stream)


def _write_folder(target: Path, members: Mapping[str, Member]) -> None:
    for name, member in members.items():
        path = target / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with member.open() as stream, path.open("wb") as output:
            shutil.copyfileobj(stream, output, _CHUNK)
        if member.executable:
            path.chmod(member.mode)
