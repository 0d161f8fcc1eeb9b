"""Checking calibration data against a model's inputs."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Union

import numpy as np

from servetune.backends.onnx import graph
from servetune.backends.onnx.graph import Feed, TensorSpec
from servetune.errors import ServeTuneError

ModelPath = Union[str, os.PathLike[str]]
Cast = Union[bool, Collection[str]]


@dataclass(frozen=True)
class CalibrationLimits:
    """The most that is read from a folder. Each is checked before the data is."""

    batches: int = 512
    batch_bytes: int = 128 * 2**20
    """Of one batch, once unpacked."""
    tensor_elements: int = 32_000_000
    graph_bytes: int = 512 * 2**20
    """Of the ONNX file; external weights do not count."""


class Inputs:
    """What a model takes, and which of its inputs may be cast to fit."""

    def __init__(self, model: ModelPath, cast: Cast = False, max_bytes: int | None = None) -> None:
        loaded = graph.load_model(model, weights=False, max_bytes=max_bytes)
        self.specs = {spec.name: spec for spec in graph.inputs(loaded)}
        self.fixed_batch = any((spec.shape or (None,))[0] for spec in self.specs.values())
        if isinstance(cast, bool):
            cast = self.specs if cast else ()
        self._cast = {cast} if isinstance(cast, str) else set(cast)
        self.check_known("The list of casts", self._cast)

    def check_known(self, subject: str, names: Iterable[str]) -> None:
        """Raise if one of the names is not an input."""
        for name in names:
            if name not in self.specs:
                raise ServeTuneError(
                    f"{subject} has {name!r} but the model takes {', '.join(self.specs)}. "
                    "Rename it, or leave it out."
                )

    def check_names(self, subject: str, names: Collection[str]) -> None:
        """Raise unless the names are exactly the inputs."""
        self.check_known(subject, names)
        if missing := [name for name in self.specs if name not in names]:
            raise ServeTuneError(
                f"{subject} lacks {missing[0]!r}; the model takes {', '.join(self.specs)}. "
                "Give an array for each, under its name."
            )

    def only_name(self, subject: str) -> str:
        """The input that a single, unnamed array is for."""
        if len(self.specs) != 1:
            raise ServeTuneError(
                f"{subject} is one array but the model takes {', '.join(self.specs)}. "
                "Give an array for each, under its name, in an .npz file or a dict."
            )
        return next(iter(self.specs))

    def check(self, subject: str, name: str, dtype: np.dtype, shape: Sequence[int]) -> None:
        """Raise unless an array of this dtype and shape, cast if allowed, fits the input."""
        spec = self.specs[name]
        found = f"{subject}: input {name!r}"
        if dtype.kind not in "biuf" and dtype != spec.dtype:
            raise ServeTuneError(
                f"{found} is {dtype} but the model takes {spec.dtype}. "
                "Save it as an array of numbers; pickled objects are never read."
            )
        if dtype.newbyteorder("=") != spec.dtype and name not in self._cast:
            raise ServeTuneError(
                f"{found} is {dtype} but the model takes {spec.dtype}. "
                f"Save it as {spec.dtype}, or pass --cast {name}."
            )
        if not spec.admits(tuple(shape)):
            raise ServeTuneError(
                f"{found} has shape {tuple(shape)} but the model takes {spec.shape_text()}. "
                "Save it in that shape, with the batch axis."
            )
        check_rows(subject, name, shape)

    def conform(self, subject: str, feed: Feed) -> Feed:
        """The batch in the model's order and dtypes."""
        self.check_names(subject, feed)
        for name, array in feed.items():
            self.check(subject, name, array.dtype, array.shape)
        return {name: _cast(subject, spec, feed[name]) for name, spec in self.specs.items()}


def check_rows(subject: str, name: str, shape: Sequence[int]) -> None:
    """Raise for a batch of 0."""
    if tuple(shape[:1]) == (0,):
        raise ServeTuneError(
            f"{subject}: input {name!r} has shape {tuple(shape)}, a batch of 0. "
            "Give at least one row, or leave the batch out."
        )


def _cast(subject: str, spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    """A safe cast may round a float to a narrower float, and changes no value in any other way."""
    if array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(spec.dtype)
        if array.dtype.kind == "f" and spec.dtype.kind not in "biu":
            kept = np.isfinite(result) == np.isfinite(array)
        else:
            kept = (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
    if not kept.all():
        raise ServeTuneError(
            f"{subject}: input {spec.name!r} holds {array[~kept].flat[0]}, which a cast to "
            f"{spec.dtype} would change. Mend the data, and save it as {spec.dtype}."
        )
    return result
