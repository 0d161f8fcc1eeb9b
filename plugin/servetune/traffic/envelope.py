"""The calls that an engine takes: its profiles and its guards."""

from __future__ import annotations

from servetune.data import Data
from servetune.traffic.conditions import EXACT, holds
from servetune.traffic.layout import Box, Layout, Shapes, Sizes
from servetune.traffic.profile import Profile
from servetune.versions import zip_equal


class Envelope(Data):
    layout: Layout
    boxes: tuple[Box, ...]
    """The profiles. The last is the wide one, and holds all the others."""
    conditions: tuple[str, ...] = ()
    """What the export assumed of the axes' sizes."""
    limits: tuple[tuple[float, float], ...] = ()
    """The lowest and highest value allowed in each input."""

    @property
    def profiles(self) -> list[Profile]:
        return [self.layout.profile(box) for box in self.boxes]

    def examples(self) -> list[list[tuple[tuple[int, ...], float]]]:
        """A call for each profile: every input's shape, and a value that the guards allow in it."""
        values = [min(max(1, low), high) for low, high in self.limits]
        calls = {self.layout.shapes(box.opt) for box in self.boxes}
        return [list(zip_equal(shapes, values)) for shapes in calls]

    def admits(self, shapes: Shapes) -> bool:
        sizes = self.layout.sizes(shapes)
        if sizes is None:
            return False
        wide = self.boxes[-1]
        inside = all(a <= s <= b for a, s, b in zip_equal(wide.min, sizes, wide.max))
        return inside and self.meets_conditions(sizes)

    def meets_conditions(self, sizes: Sizes) -> bool:
        # torch.export reasons about sizes from 2 up. Size 1 is in a profile only if it was tried.
        named = {axis: max(2, size) for axis, size in zip_equal(self.layout.axes, sizes)}
        named |= {EXACT + axis: size for axis, size in zip_equal(self.layout.axes, sizes)}
        return all(holds(condition, named) for condition in self.conditions)
