"""A calibration set: batches of a model's inputs, of any mix of shapes."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from servetune.backends.onnx.graph import Feed
from servetune.errors import ServeTuneError
from servetune.traffic.profile import Shape
from servetune.tuning.calibration import arrays, calls, conform, folder
from servetune.tuning.calibration.arrays import Shapes
from servetune.tuning.calibration.conform import CalibrationLimits, Cast, Inputs, ModelPath
from servetune.tuning.calibration.screening import IN_FILES, Screen
from servetune.versions import zip_equal


class CalibrationSet:
    """Batches, each `{ONNX input name: array}`, that can be read any number of times.

    Make one with a `from_` method; `model` there is the path of an ONNX file, and `cast` is True
    or the names of the inputs that may be cast to its dtypes. A set is also a calibration data
    reader for ModelOpt and ONNX Runtime.
    """

    def __init__(self, count: int, read: Callable[[int], Feed], *, random: bool = False) -> None:
        if count < 1:
            raise ServeTuneError("The calibration set has no samples. Give at least one batch.")
        self.random = random
        """Whether the data is made up, so that it says nothing about accuracy."""
        self._count, self._read = count, read
        self._cursor = 0
        self._screened = False

    @classmethod
    def from_feeds(cls, feeds: Iterable[Mapping[str, Any]]) -> CalibrationSet:
        """From batches that already have ONNX names. Empty ones are skipped; nothing is copied."""
        kept = []
        for index, feed in enumerate(feeds):
            if feed:
                kept.append({name: calls.to_array(value) for name, value in feed.items()})
                for name, array in kept[-1].items():
                    conform.check_rows(f"Sample {index}", name, array.shape)
        return cls(len(kept), lambda index: dict(kept[index]))

    @classmethod
    def from_samples(
        cls,
        samples: Iterable[tuple[Sequence[Any], Mapping[str, Any]]],
        model: ModelPath | Callable[..., Any],
        *,
        cast: Cast = False,
    ) -> CalibrationSet:
        """From the `(args, kwargs)` of calls. `model` may also be the module that was called."""
        inputs = None if callable(model) else Inputs(model, cast)
        feeds = []
        for index, sample in enumerate(samples):
            subject = f"Sample {index}"
            args, kwargs = _call(subject, sample)
            if not args and not kwargs:
                continue
            if callable(model):
                feed = calls.name_by_signature(subject, args, kwargs, model)
            elif inputs:
                feed = calls.name_by_inputs(subject, args, kwargs, list(inputs.specs))
            _check_tensors(subject, feed)
            feeds.append(inputs.conform(subject, feed) if inputs else feed)
        return cls.from_feeds(feeds)

    @classmethod
    def from_arrays(
        cls, data: Any, model: ModelPath, shapes: Shapes = None, *, cast: Cast = False
    ) -> CalibrationSet:
        """From one array, or a dict of them, cut into steps along the first axis.

        `shapes`, such as `sample:2x4x64x64,timestep:1`, gives the shape of a step. An input that
        it leaves out has the model's batch size, or 1 where that is dynamic.
        """
        inputs = Inputs(model, cast)
        subject = "The calibration data"
        named = data if isinstance(data, Mapping) else {inputs.only_name(subject): data}
        whole = {name: calls.to_array(value) for name, value in named.items()}
        return cls(*arrays.cut(subject, whole, inputs, shapes))

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        model: ModelPath,
        shapes: Shapes = None,
        *,
        cast: Cast = False,
        limits: CalibrationLimits | None = None,
    ) -> CalibrationSet:
        """`from_arrays` for one `.npy` or `.npz` file, which must fit the limits of one batch."""
        limits = limits or CalibrationLimits()
        inputs = Inputs(model, cast, limits.graph_bytes)
        whole = folder.read_file(Path(path), inputs, limits)
        return cls(*arrays.cut(str(path), whole, inputs, shapes))

    @classmethod
    def from_folder(
        cls,
        path: str | os.PathLike[str],
        model: ModelPath,
        *,
        cast: Cast = False,
        limits: CalibrationLimits | None = None,
    ) -> CalibrationSet:
        """From a folder with a `.npy` (one input) or `.npz` file for each batch, streamed."""
        limits = limits or CalibrationLimits()
        files = folder.batch_files(Path(path), limits)
        inputs = Inputs(model, cast, limits.graph_bytes)
        for file in files:
            for name, header in folder.check_sizes(file, inputs, limits).items():
                inputs.check(str(file), name, *header)

        def read(index: int) -> Feed:
            return inputs.conform(str(files[index]), folder.read_file(files[index], inputs, limits))

        return cls(len(files), read)

    @classmethod
    def from_iterable(
        cls,
        batches: Iterable[Any],
        model: ModelPath,
        *,
        cast: Cast = False,
        max_batches: int | None = 512,
    ) -> CalibrationSet:
        """From the first `max_batches` of a `DataLoader` or any iterable, with or without labels.

        It is read once, into temporary files that last as long as the set.
        """
        inputs = Inputs(model, cast)
        spool = tempfile.TemporaryDirectory(prefix="servetune-calibration-")
        count = 0
        for batch in itertools.islice(batches, max_batches):
            subject = f"Batch {count}"
            feed = calls.without_labels(batch, list(inputs.specs))
            _check_tensors(subject, feed)
            np.savez(Path(spool.name, f"{count}.npz"), *inputs.conform(subject, feed).values())
            count += 1

        def read(index: int) -> Feed:
            with np.load(Path(spool.name, f"{index}.npz")) as saved:
                pairs = zip_equal(inputs.specs.values(), saved.values())
                return {spec.name: array.view(spec.dtype) for spec, array in pairs}

        return cls(count, read)

    @classmethod
    def from_random(
        cls, model: ModelPath, shapes: Shapes = None, *, batches: int = 8, seed: int = 0
    ) -> CalibrationSet:
        """Seeded random data, for trials of speed only. Axes that `shapes` leaves open are 1."""
        return cls(batches, arrays.random_batches(Inputs(model), shapes, seed), random=True)

    def shape_counts(self) -> list[tuple[dict[str, Shape], int]]:
        """Each combination of shapes and the number of batches that have it, commonest first."""
        counts = Counter(tuple((n, a.shape) for n, a in sorted(feed.items())) for feed in self)
        return [(dict(shapes), count) for shapes, count in counts.most_common()]

    def joined(self) -> Feed:
        """One array for each input, with the rows of every batch."""
        feeds = list(self)
        layouts = [{n: a.shape[1:] for n, a in feed.items()} for feed in feeds]
        for index, layout in enumerate(layouts):
            if layout != layouts[0]:
                raise ServeTuneError(
                    f"Batch {index} has rows of {layout} but batch 0 has {layouts[0]}, so they "
                    "cannot be joined. Use the set as it is: calibration takes mixed shapes."
                )
        return {n: np.concatenate([np.atleast_1d(feed[n]) for feed in feeds]) for n in feeds[0]}

    def screened(self) -> CalibrationSet:
        """This set without the batches that hold NaN, infinity or absurd values."""
        if self._screened:
            return self
        sound = Screen(self, IN_FILES).sound
        if not sound:
            raise ServeTuneError(
                "Every calibration batch holds NaN, infinity or absurd values, but scales need "
                "finite data. Check how the batches were made."
            )
        result = self.subset(sound)
        result._screened = True
        return result

    def subset(self, indices: Sequence[int]) -> CalibrationSet:
        """The batches at these positions."""
        return CalibrationSet(len(indices), lambda at: self[indices[at]], random=self.random)

    def get_next(self) -> Feed | None:
        """The next batch, or None after the last."""
        if self._cursor >= self._count:
            return None
        self._cursor += 1
        return self[self._cursor - 1]

    def get_first(self) -> Feed:
        """The first batch. What `get_next` gives next stays the same."""
        return self[0]

    def rewind(self) -> None:
        """Make `get_next` start again."""
        self._cursor = 0

    def __getitem__(self, index: int) -> Feed:
        return self._read(range(self._count)[index])

    def __iter__(self) -> Iterator[Feed]:
        return map(self._read, range(self._count))

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<CalibrationSet of {self._count} {'random ' * self.random}batches>"


def _call(subject: str, sample: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    listed = isinstance(sample, Sequence) and not isinstance(sample, (str, bytes, bytearray))
    if sample is None or (listed and not sample):
        return (), {}
    if listed and len(sample) == 2:
        args, kwargs = sample
        if isinstance(args, (list, tuple, type(None))) and isinstance(
            kwargs, (Mapping, type(None))
        ):
            return args or (), kwargs or {}
    raise ServeTuneError(
        f"{subject} is a {type(sample).__name__} that is not (args, kwargs). "
        "Write ((x,), {}) for the call module(x), or use from_iterable."
    )


def _check_tensors(subject: str, feed: Feed) -> None:
    if not feed:
        raise ServeTuneError(
            f"{subject} has no tensor, but calibration needs the model's inputs. "
            "Give torch tensors or NumPy arrays, after any preprocessing."
        )
