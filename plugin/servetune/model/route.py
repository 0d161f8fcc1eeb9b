"""A route, loaded: guards, input transform and engine. The builder gates the very same code."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from servetune.backends import ENGINE_FILE, open_runner
from servetune.backends.runner import Declined, Then
from servetune.errors import ServeTuneError
from servetune.model.structure import TENSOR, leaves, revive
from servetune.store.manifests import Cut, Route
from servetune.traffic.counts import MAX_SHAPES
from servetune.traffic.drift import OUTSIDE_PROFILES
from servetune.traffic.layout import Layout, Shapes


class LoadedRoute:
    def __init__(
        self, route: Route, folder: Path, device: torch.device, threads: int | None, memory: int
    ) -> None:
        self.route, self.device = route, device
        self.runner = open_runner(
            route.backend,
            folder / ENGINE_FILE[route.backend],
            device=device,
            threads=threads,
            limits=route.envelope.limits,
            padding=route.padding,
            memory=memory,
        )
        wanted = [*route.signature.names, *onnx_output_names(route)]
        found = [*self.runner.input_names, *self.runner.output_names]
        if found != wanted:
            raise ServeTuneError(f"The engine has tensors {found} where {wanted} were exported.")
        self._dtypes: list[torch.dtype] = [getattr(torch, name) for name in route.outputs.dtypes]
        self._admitted: dict[Shapes, bool] = {}
        self._cutter = route.cut and Cutter(route.cut, route.envelope.layout)

    def run(self, inputs: Sequence[Tensor], shapes: Shapes, then: Then | None = None) -> Any:
        """As `Runner.run`, with outputs in the original's dtypes."""
        self._admit(shapes)
        cutter = self._cutter
        if cutter:
            inputs, length = cutter.cut(inputs)
            shapes = tuple([tensor.shape for tensor in inputs])
            self._admit(shapes)

        def restore(outputs: list[Tensor]) -> Any:
            if cutter:
                outputs = cutter.fill(outputs, length)
            for index, dtype in enumerate(self._dtypes):
                if outputs[index].dtype is not dtype:
                    outputs[index] = outputs[index].to(dtype)
            return then(outputs) if then else outputs

        return self.runner.run(inputs, shapes, restore)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.run(inputs, tuple([tensor.shape for tensor in inputs]))

    def _admit(self, shapes: Shapes) -> None:
        admitted = self._admitted.get(shapes)
        if admitted is None:
            if len(self._admitted) >= MAX_SHAPES:
                self._admitted.clear()
            admitted = self._admitted[shapes] = self.route.envelope.admits(shapes)
        if not admitted:
            raise Declined(OUTSIDE_PROFILES)

    def warm(self) -> None:
        """Run every profile once, on values that the guards allow."""
        arguments = revive(self.route.signature.arguments, self.device)
        dtypes = [leaf[1] for _, leaf in leaves(arguments) if leaf[0] == TENSOR]
        for example in self.route.envelope.examples():
            inputs = [
                torch.full(shape, value, dtype=dtype, device=self.device)
                for (shape, value), dtype in zip(example, dtypes, strict=True)
            ]
            try:
                self(inputs)
            except Declined:
                continue

    def close(self) -> None:
        self.runner.close()


def onnx_output_names(route: Route) -> list[str]:
    return distinct_outputs([rule.name for rule in route.outputs.rules], route.signature.names)


def distinct_outputs(outputs: Sequence[str], inputs: Sequence[str]) -> list[str]:
    """Output names that no input has: in ONNX they share one namespace."""
    return [f"output.{name}" if name in inputs else name for name in outputs]


class Cutter:
    """Applies a `Cut` to tensors on the CPU."""

    def __init__(self, cut: Cut, layout: Layout) -> None:
        self._cut = cut
        self._dims = [
            (index, dim)
            for index, dims in enumerate(layout.inputs.values())
            for dim, axis in enumerate(dims)
            if axis == cut.axis
        ]

    def cut(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], int]:
        """The inputs without their common padding, and the length that they had."""
        mask: Any = inputs[self._cut.mask].numpy()
        rows, length = mask.shape
        used = (mask[0] if rows == 1 else mask.any(axis=0)).nonzero()[0]
        # With no real position at all, an answer may well depend on the padded length.
        if not len(used) or (rows > 1 and not mask.any(axis=1).all()):
            return inputs, length
        keep = max(int(used[-1]) + 1, self._cut.shortest)
        if keep >= length:
            return inputs, length
        inputs = list(inputs)
        for index, dim in self._dims:
            inputs[index] = inputs[index].narrow(dim, 0, keep)
        return inputs, length

    def fill(self, outputs: list[Tensor], length: int) -> list[Tensor]:
        for index, dims in enumerate(self._cut.outputs):
            if self._cut.axis in dims:
                short = outputs[index]
                shape = [
                    length if d == self._cut.axis else s
                    for d, s in zip(dims, short.shape, strict=True)
                ]
                outputs[index] = short.new_zeros(shape)
                outputs[index][tuple(map(slice, short.shape))] = short
        return outputs
