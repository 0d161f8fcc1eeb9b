"""Padding calls up to a few fixed shapes, and cutting the answers back."""

from __future__ import annotations

from collections.abc import Sequence

from servetune.data import Data
from servetune.traffic.layout import Box, Dims, Layout, Shapes, Sizes
from servetune.versions import zip_equal


class Padding(Data):
    """Which axes may be padded with zeros, and up to what."""

    layout: Layout
    axes: tuple[str, ...]
    buckets: tuple[Sizes, ...]
    """Cheapest first."""
    outputs: tuple[Dims, ...]
    """The outputs' shapes, in the layout's axis names."""
    mask: int | None = None
    """The input in which an added row needs one real position, to keep its outputs finite."""

    def bucket(self, shapes: Shapes) -> Shapes | None:
        """The cheapest fixed shapes that hold a call."""
        sizes = self.layout.sizes(shapes)
        if sizes is None:
            return None
        for bucket in self.buckets:
            pairs = zip_equal(self.layout.axes, sizes, bucket)
            if all(
                size == room or (size < room and axis in self.axes) for axis, size, room in pairs
            ):
                return self.layout.shapes(bucket)
        return None

    def covers(self, box: Box) -> bool:
        """Whether every call inside `box` has a bucket."""
        return box.max in self.buckets and all(
            low == high or axis in self.axes
            for axis, low, high in zip_equal(self.layout.axes, box.min, box.max)
        )

    def windows(self, shapes: Shapes) -> Sequence[tuple[slice, ...]]:
        """For each output, the part that belongs to a call of these shapes."""
        sizes = dict(zip_equal(self.layout.axes, self.layout.sizes(shapes) or ()))
        return [
            tuple(
                slice(sizes[dim] if isinstance(dim, str) and dim in self.axes else None)
                for dim in dims
            )
            for dims in self.outputs
        ]
