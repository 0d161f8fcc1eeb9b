"""Batches in `.npy` and `.npz` files. Headers are checked first; data is read when needed."""

from __future__ import annotations

import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
from numpy.lib import format as npy

from servetune.backends.onnx.graph import Feed
from servetune.errors import ServeTuneError, explained
from servetune.traffic.profile import Shape
from servetune.tuning.calibration.conform import CalibrationLimits, Inputs

T = TypeVar("T")
Header = tuple[np.dtype, Shape]

_SUFFIXES = (".npy", ".npz")
_SAVE_AGAIN = "Save it again with numpy.save or numpy.savez, or remove it."
_UNREADABLE = (
    *(OSError, EOFError, ValueError, SyntaxError, RuntimeError, TypeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


def batch_files(folder: Path, limits: CalibrationLimits) -> list[Path]:
    """The folder's array files in natural order, without hidden files and other strays."""
    if not folder.is_dir():
        found = "is a file" if folder.exists() else "does not exist"
        raise ServeTuneError(f"{folder} {found}. Give a folder of .npy or .npz files.")
    files = [
        file
        for file in folder.iterdir()
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".") and file.is_file()
    ]
    if not files:
        inner = folder / "calibration"
        remedy = f"Did you mean {inner}?" if inner.is_dir() else "Save one there for each batch."
        raise ServeTuneError(f"{folder} has no .npy or .npz files. {remedy}")
    if len(files) > limits.batches:
        raise ServeTuneError(
            f"{folder} has {len(files)} batches but the limit is {limits.batches}. "
            "Remove some, or raise batches (--max-batches)."
        )
    return sorted(files, key=lambda file: (_natural(file.name), file.name))


def check_sizes(file: Path, inputs: Inputs, limits: CalibrationLimits) -> dict[str, Header]:
    """The file's headers, if they name the model's inputs and are within the limits."""
    headers = _each_array(file, inputs, _header)
    inputs.check_names(str(file), headers)
    total = 0
    for name, (dtype, shape) in headers.items():
        if (elements := math.prod(shape)) > limits.tensor_elements:
            raise ServeTuneError(
                f"{file}: input {name!r} has {elements:,} elements but the limit is "
                f"{limits.tensor_elements:,}. Split it into a folder of batches, or raise "
                "tensor_elements (--max-tensor-elements)."
            )
        total += elements * max(dtype.itemsize, inputs.specs[name].dtype.itemsize)
    if total > limits.batch_bytes:
        raise ServeTuneError(
            f"{file} unpacks to {total:,} bytes but the limit is {limits.batch_bytes:,}. "
            "Split it into a folder of batches, or raise batch_bytes (--max-batch-bytes)."
        )
    return headers


def read_file(file: Path, inputs: Inputs, limits: CalibrationLimits) -> Feed:
    """The file's arrays by input name. The limits are checked again: it may have changed."""
    check_sizes(file, inputs, limits)
    return _each_array(file, inputs, lambda stream: npy.read_array(stream, allow_pickle=False))


def _each_array(file: Path, inputs: Inputs, read: Callable[[IO[bytes]], T]) -> dict[str, T]:
    failure = f"{file} cannot be read as NumPy arrays"
    with explained(failure, _SAVE_AGAIN, *_UNREADABLE), file.open("rb") as stream:
        is_single = stream.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
        stream.seek(0)
        if is_single:
            return {inputs.only_name(str(file)): read(stream)}
        arrays = {}
        with zipfile.ZipFile(stream) as archive:
            for member in archive.namelist():
                with archive.open(member) as packed:
                    arrays[member.removesuffix(".npy")] = read(packed)
    if list(arrays) == ["arr_0"] and "arr_0" not in inputs.specs:  # From np.savez(file, array).
        return {inputs.only_name(str(file)): arrays["arr_0"]}
    return arrays


def _header(stream: IO[bytes]) -> Header:
    first = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    try:
        shape, _, dtype = read(stream)
    except MemoryError:  # How Python's parser says that its stack is full.
        raise ValueError("its header is nested too deeply") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    return dtype, shape


def _natural(name: str) -> list[str | int]:
    parts = re.split(r"(\d+)", name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
