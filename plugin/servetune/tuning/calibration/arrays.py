"""Batches cut from whole arrays, and random ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Union

import numpy as np

from servetune.backends.onnx.graph import Feed, TensorSpec
from servetune.errors import ServeTuneError
from servetune.traffic.profile import Shape
from servetune.tuning.calibration.conform import Inputs, check_rows

Shapes = Union[str, Mapping[str, Sequence[int]], None]

_ITEM = re.compile(r"(.+?)\s*[:=]\s*(\d+(?:\s*[x\u00d7*]\s*\d+)*)", re.IGNORECASE)


def parse_shapes(shapes: Shapes) -> dict[str, Shape]:
    """`sample:2x4x64x64,timestep:1` as a shape for each name."""
    if not isinstance(shapes, str):
        return {name: tuple(shape) for name, shape in (shapes or {}).items()}
    parsed = {}
    for item in filter(None, map(str.strip, re.split(r"[,;]", shapes))):
        match = _ITEM.fullmatch(item)
        if not match:
            raise ServeTuneError(
                f"The shapes have {item!r} but each should be a name and its sizes. "
                "Write them as in sample:2x4x64x64,timestep:1."
            )
        name = match[1].strip("'\"")
        if name in parsed:
            raise ServeTuneError(f"The shapes give {name!r} twice. Remove one.")
        parsed[name] = tuple(map(int, re.findall(r"\d+", match[2])))
    return parsed


def cut(
    subject: str, arrays: Feed, inputs: Inputs, shapes: Shapes
) -> tuple[int, Callable[[int], Feed]]:
    """How many steps the arrays make, and a function that gives each."""
    named = _named(inputs, shapes)
    inputs.check_names(subject, arrays)
    rows = {}
    for name, array in arrays.items():
        check_rows(subject, name, array.shape)
        step = named.get(name) or _default_shape(inputs.specs[name]) or (1,)
        if not array.ndim or (name in named and array.shape[1:] != step[1:]):
            raise ServeTuneError(
                f"{subject}: input {name!r} has shape {array.shape}, which is not rows for steps "
                f"of {step}. Make the two agree on every axis but the first."
            )
        rows[name] = step[0]

    steps = {name: len(array) / rows[name] for name, array in arrays.items()}
    # A short last step is kept, unless the model's batch size is fixed.
    count = next(iter(steps.values()))
    if len(set(steps.values())) > 1 or (inputs.fixed_batch and not count.is_integer()):
        found = ", ".join(
            f"{n!r} has {len(a)} rows in steps of {rows[n]}" for n, a in arrays.items()
        )
        raise ServeTuneError(
            f"{subject}: {found}, but every input must make the same whole number of steps. "
            "Trim the arrays, or give the steps' shapes (--shapes)."
        )

    def step_at(index: int) -> Feed:
        feed = {n: a[index * rows[n] : (index + 1) * rows[n]] for n, a in arrays.items()}
        scalars = [n for n, a in feed.items() if inputs.specs[n].shape == () and a.size == 1]
        return inputs.conform(subject, feed | {n: feed[n].reshape(()) for n in scalars})

    step_at(0)
    return int(np.ceil(count)), step_at


def random_batches(inputs: Inputs, shapes: Shapes, seed: int) -> Callable[[int], Feed]:
    """A function that gives the same random batch for the same index.

    Integers are 0 or 1, which are valid as indices and as masks.
    """
    named = _named(inputs, shapes)

    def batch_at(index: int) -> Feed:
        random = np.random.default_rng([seed, index])
        feed = {}
        for name, spec in inputs.specs.items():
            shape = () if spec.shape == () else named.get(name) or _default_shape(spec)
            whole = spec.dtype.kind in "biu"
            values = random.integers(0, 2, shape) if whole else random.standard_normal(shape)
            feed[name] = np.asarray(values, spec.dtype)
        return inputs.conform("The random batch", feed)

    batch_at(0)
    return batch_at


def _named(inputs: Inputs, shapes: Shapes) -> dict[str, Shape]:
    named = parse_shapes(shapes)
    inputs.check_known("The list of shapes", named)
    for name, shape in named.items():
        check_rows("The list of shapes", name, shape)
    return named


def _default_shape(spec: TensorSpec) -> Shape:
    return tuple(size or 1 for size in spec.shape or ())
