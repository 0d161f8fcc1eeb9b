"""Two engines for one signature: one for its small calls, and one for the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from servetune.backends.runner import Declined, Runner, Then
from servetune.traffic.drift import OUTSIDE_PROFILES
from servetune.traffic.layout import Shapes

if TYPE_CHECKING:
    from servetune.model.route import LoadedRoute


class BySize(Runner):
    """Each keeps its own guards. The conditions of the `small` one say where it ends."""

    def __init__(self, small: LoadedRoute, large: LoadedRoute) -> None:
        self._small, self._large = small, large
        self.input_names = small.route.signature.names
        self.output_names = [rule.name for rule in small.route.outputs.rules]

    def run(
        self, inputs: Sequence[Tensor], shapes: Shapes | None = None, then: Then | None = None
    ) -> Any:
        shapes = shapes or tuple([tensor.shape for tensor in inputs])
        try:
            return self._small.run(inputs, shapes, then)
        except Declined as declined:
            if declined.args[0] != OUTSIDE_PROFILES:
                raise
        return self._large.run(inputs, shapes, then)

    def maintain(self) -> bool:
        return self._small.runner.maintain() or self._large.runner.maintain()

    def close(self) -> None:
        self._small.close()
        self._large.close()
