"""Which axes of a call's inputs vary, and which of them move together."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Union

from servetune.data import Data
from servetune.traffic.profile import Profile, Shape
from servetune.versions import zip_equal

Shapes = tuple[Shape, ...]
"""The shape of every input of one call."""
Sizes = tuple[int, ...]
"""The size of every varying axis of one call."""
Dims = tuple[Union[int, str], ...]
"""A shape in which a varying axis stands by its name."""

BATCH = "batch"
ROWS = "rows"
"""The batch of a module that does not have it first in every input."""


class Box(NamedTuple):
    """A profile, given by the sizes of the varying axes."""

    min: Sizes
    opt: Sizes
    max: Sizes


class Layout(Data):
    """The inputs' shapes, with a name in place of each size that varies."""

    inputs: dict[str, Dims]

    @property
    def axes(self) -> tuple[str, ...]:
        named = (dim for dims in self.inputs.values() for dim in dims if isinstance(dim, str))
        return tuple(dict.fromkeys(named))

    def sizes(self, shapes: Sequence[Sequence[int]]) -> Sizes | None:
        """The sizes of the axes, or None if `shapes` breaks a fixed size or a tie."""
        found: dict[str, int] = {}
        for dims, shape in zip_equal(self.inputs.values(), shapes):
            if len(dims) != len(shape):
                return None
            for dim, size in zip_equal(dims, shape):
                if size != (found.setdefault(dim, size) if isinstance(dim, str) else dim):
                    return None
        return tuple(found.values())

    def shapes(self, sizes: Sizes) -> Shapes:
        """The inverse of `sizes`."""
        named = dict(zip_equal(self.axes, sizes))
        return tuple(
            tuple(named[dim] if isinstance(dim, str) else dim for dim in dims)
            for dims in self.inputs.values()
        )

    def points(self, counts: Mapping[Shapes, float]) -> dict[Sizes, float]:
        """Shape counts as counts of sizes. Shapes that do not fit are left out."""
        found = ((self.sizes(shapes), count) for shapes, count in counts.items())
        return {sizes: count for sizes, count in found if sizes is not None and count > 0}

    def profile(self, box: Box) -> Profile:
        return Profile(dict(zip_equal(self.inputs, zip_equal(*map(self.shapes, box)))))

    def with_rows(self) -> Layout:
        """If each input has one size of 1 among its first two, with those as a varying axis."""
        if any(dims and dims[:2].count(1) != 1 for dims in self.inputs.values()):
            return self
        return Layout(
            inputs={
                name: (*(ROWS if dim == 1 else dim for dim in dims[:2]), *dims[2:])
                for name, dims in self.inputs.items()
            }
        )

    def fixed(self, sizes: Mapping[str, int]) -> Layout:
        """This layout with some axes no longer varying."""
        return Layout(
            inputs={
                name: tuple(sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in dims)
                for name, dims in self.inputs.items()
            }
        )


def find_layout(
    names: Sequence[str],
    seen: Collection[Shapes],
    *,
    batch: bool = True,
    also: Collection[tuple[int, int]] = (),
) -> Layout:
    """Tie together the axes that were equal in every call.

    With `batch`, the leading axis varies even if one size was seen; so do the (input, axis)
    pairs in `also`, and everything tied to them.
    """
    calls = list(seen)
    history = {
        (index, axis): tuple(call[index][axis] for call in calls)
        for index, shape in enumerate(calls[0])
        for axis in range(len(shape))
    }
    forced = {(axis, history[index, axis]) for index, axis in also}
    leading = next((sizes for (_, axis), sizes in history.items() if axis == 0), None)
    named: dict[object, str] = {}

    def dim(index: int, axis: int) -> int | str:
        sizes = history[index, axis]
        varies = len(set(sizes)) > 1
        if sizes == leading and (varies or (batch and axis == 0)):
            return BATCH
        if not varies and (axis, sizes) not in forced:
            return sizes[0]
        return named.setdefault(sizes, f"axis{len(named) + 1}")

    return Layout(
        inputs={
            name: tuple(dim(index, axis) for axis in range(len(calls[0][index])))
            for index, name in enumerate(names)
        }
    )


def shape_class(shapes: Shapes) -> str:
    """A coarse name for a call's shapes: its rows and the size of a row, in powers of two."""
    largest = max(shapes, key=math.prod, default=())
    rows = largest[0] if largest else 1
    return f"{rows.bit_length()}x{math.prod(largest[1:]).bit_length()}"
