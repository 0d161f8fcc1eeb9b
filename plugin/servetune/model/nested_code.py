"""An archive's code other than the Python files at its top: in folders, zipped, or compiled."""

from __future__ import annotations

import contextlib
import hashlib
import os
import zipfile
from collections.abc import Collection, Iterator
from importlib.metadata import Distribution
from pathlib import Path

_CODE = (".py", ".pyc", ".so")
_ZIPPED = (".zip", ".egg", ".whl", ".pyz")
_CACHES = (".", "__pycache__", "torchinductor_")


def nested_code(model_dir: Path, added: Collection[str]) -> list[tuple[str, str]]:
    """The path and a checksum of each file. `added` names the folders that are not the user's."""
    found = []
    for file in _own_files(model_dir, added):
        name = file.relative_to(model_dir).as_posix()
        # What the worker cannot read, it has not imported.
        with contextlib.suppress(OSError, zipfile.BadZipFile):
            if file.suffix in _ZIPPED:
                found += [(f"{name}/{member}", mark) for member, mark in _zipped(file)]
            elif file.suffix != ".py" or file.parent != model_dir:
                found.append((name, hashlib.sha256(file.read_bytes()).hexdigest()))
    return sorted(found)


def _zipped(file: Path) -> Iterator[tuple[str, str]]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.filename.endswith(_CODE) and "__pycache__" not in member.filename:
                yield member.filename, f"{member.CRC} {member.file_size}"


def _own_files(model_dir: Path, added: Collection[str]) -> Iterator[Path]:
    """Without a venv, TorchServe has pip install the requirements among the archive's files."""
    installed = {
        model_dir / file
        for record in model_dir.glob("*.dist-info")
        for file in Distribution.at(record).files or ()
    }
    # pip lists the scripts where it first put them, and then moves them to `bin`.
    installed |= {model_dir / "bin" / file.name for file in installed if file.parent.name == "bin"}
    seen = set()
    for at, folders, names in os.walk(model_dir, followlinks=True):
        folder = Path(at)
        if folder.resolve() in seen or "pyvenv.cfg" in names:
            folders.clear()
            continue
        seen.add(folder.resolve())
        skipped = added if folder == model_dir else ()
        folders[:] = sorted(n for n in folders if n not in skipped and not n.startswith(_CACHES))
        files = (folder / name for name in names if name.endswith(_CODE + _ZIPPED))
        yield from (file for file in files if file not in installed)
