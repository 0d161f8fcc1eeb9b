"""A profile: the smallest, the usual and the largest shape of each input."""

from __future__ import annotations

import json
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Union

from servetune.errors import ServeTuneError
from servetune.strict_json import read_json
from servetune.versions import zip_equal

Shape = tuple[int, ...]
InputKey = Union[str, int, tuple[Union[str, int], ...]]


class ShapeRange(NamedTuple):
    """The shapes that one input may take; kernels are chosen for `opt`."""

    min: Shape
    opt: Shape
    max: Shape


def input_name(path: InputKey) -> str:
    """The ONNX name of the tensor at `path` in the arguments of `forward`.

    `("batch", "images", 0)` is `batch.images.0`. A string is already a name.
    """
    if isinstance(path, str):
        return path
    parts = path if isinstance(path, tuple) else (path,)
    return ".".join(re.sub(r"[^\w.-]", "_", str(part)) for part in parts)


class Profile(Mapping[str, ShapeRange]):
    """An immutable map from input to its (min, opt, max) shapes.

    An input is addressed by its ONNX name, by its path in the arguments of `forward`, or by
    its position among the model's inputs.
    """

    __slots__ = ("_ranges",)

    def __init__(self, ranges: Mapping[Any, Sequence[Sequence[int]]] | None = None) -> None:
        self._ranges = {
            input_name(key): _checked(input_name(key), shapes)
            for key, shapes in (ranges or {}).items()
        }

    def add(
        self, name: InputKey, min: Sequence[int], opt: Sequence[int], max: Sequence[int]
    ) -> Profile:
        """A new profile that also has, or replaces, this input."""
        return Profile({**self._ranges, input_name(name): (min, opt, max)})

    def fits(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether every input of this profile has a shape in `shapes` that is in range."""
        for name, (low, _, high) in self._ranges.items():
            shape = shapes.get(name)
            if shape is None or len(shape) != len(low):
                return False
            if not all(a <= size <= b for a, size, b in zip_equal(low, shape, high)):
                return False
        return True

    def resolve(self, names: Sequence[str]) -> Profile:
        """This profile with positions replaced by a model's input names, all of them checked."""
        resolved = {}
        for key, shapes in self._ranges.items():
            by_position = key not in names and key.isdecimal() and int(key) < len(names)
            name = names[int(key)] if by_position else key
            if name not in names:
                raise ServeTuneError(
                    f"The profile names input {key!r} but the model takes {', '.join(names)}. "
                    "Use one of those names."
                )
            if name in resolved:
                raise ServeTuneError(f"The profile gives input {name!r} twice. Remove one.")
            resolved[name] = shapes
        return Profile(resolved)

    def to_dict(self) -> dict[str, dict[str, list[int]]]:
        """`{input: {"min": [...], "opt": [...], "max": [...]}}`."""
        return {
            name: {corner: list(shape) for corner, shape in shapes._asdict().items()}
            for name, shapes in self._ranges.items()
        }

    @classmethod
    def from_dict(cls, data: Any) -> Profile:
        """The inverse of `to_dict`."""
        try:
            return cls({name: [r[c] for c in ShapeRange._fields] for name, r in data.items()})
        except (AttributeError, KeyError, TypeError):
            raise ServeTuneError(
                f"{str(data)[:80]} is not a profile. "
                'Write {"INPUT": {"min": [1, 8], "opt": [1, 32], "max": [8, 128]}}.'
            ) from None

    def to_json(self) -> str:
        """`to_dict` as JSON text."""
        return json.dumps(self.to_dict())

    @classmethod
    def from_json(cls, text: str | bytes) -> Profile:
        """The inverse of `to_json`."""
        try:
            return cls.from_dict(read_json(text, repeats=False))
        except ValueError as error:
            raise ServeTuneError(f"The profile is not JSON: {error}. Mend that place.") from None

    def to_polygraphy(self) -> Any:
        """The same ranges as a `polygraphy.backend.trt.Profile`."""
        from polygraphy.backend.trt import Profile as PolygraphyProfile

        profile = PolygraphyProfile()
        for name, shapes in self._ranges.items():
            profile.add(name, *shapes)
        return profile

    @classmethod
    def from_polygraphy(cls, profile: Any) -> Profile:
        """The inverse of `to_polygraphy`."""
        return cls({name: (r.min, r.opt, r.max) for name, r in profile.items()})

    def __getitem__(self, key: InputKey) -> ShapeRange:
        return self._ranges[input_name(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ranges)

    def __len__(self) -> int:
        return len(self._ranges)

    def __hash__(self) -> int:
        return hash(frozenset(self._ranges.items()))

    def __repr__(self) -> str:
        adds = (
            f".add({name!r}, min={r.min}, opt={r.opt}, max={r.max})"
            for name, r in self._ranges.items()
        )
        return "Profile()" + "".join(adds)


def tightest(profiles: Iterable[Profile], shapes: Mapping[str, Sequence[int]]) -> int | None:
    """The index of the profile that fits `shapes` and admits the fewest others."""
    fitting = [(_breadth(p), index) for index, p in enumerate(profiles) if p.fits(shapes)]
    return min(fitting)[1] if fitting else None


def _breadth(profile: Profile) -> int:
    return sum(math.prod(b - a + 1 for a, b in zip_equal(r.min, r.max)) for r in profile.values())


def _checked(name: str, shapes: Sequence[Sequence[int]]) -> ShapeRange:
    if not name:
        raise ServeTuneError("A profile has an input with no name. Give its name or its path.")
    try:
        low, opt, high = (tuple(map(_size, shape)) for shape in shapes)
    except (TypeError, ValueError):
        raise ServeTuneError(
            f"Profile input {name!r} is {shapes!r}. Give three shapes of whole numbers: "
            "min, opt and max."
        ) from None
    found = f"Profile input {name!r} has min {low}, opt {opt} and max {high}"
    if not len(low) == len(opt) == len(high):
        raise ServeTuneError(f"{found}. Give all three the same number of axes.")
    for axis, (a, b, c) in enumerate(zip_equal(low, opt, high)):
        if not 0 <= a <= b <= c:
            raise ServeTuneError(f"{found}. Make 0 <= min <= opt <= max on axis {axis}.")
    return ShapeRange(low, opt, high)


def _size(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError
    return operator.index(value)
