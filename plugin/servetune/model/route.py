"""A route, loaded: guards, input transform and engine. The builder gates the very same code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from servetune import backends
from servetune.backends import SATURATION
from servetune.backends.runner import Declined, Runner, Then
from servetune.backends.wrapping import open_runner
from servetune.errors import ServeTuneError
from servetune.model import structure
from servetune.model.by_size import BySize
from servetune.model.callee import callee_of, output_names
from servetune.model.cutter import Cutter
from servetune.model.decisions import Decisions, to_host
from servetune.model.discovery import unwrapped
from servetune.model.parts import PartsRunner
from servetune.model.watch import Watch
from servetune.store.manifests import Route
from servetune.traffic.counts import MAX_SHAPES
from servetune.traffic.drift import OUTSIDE_PROFILES, SATURATED
from servetune.traffic.layout import Shapes
from servetune.traffic.rows import has_trailing_padding
from servetune.versions import zip_equal

ODD_MASK = "a mask of a kind that was not proved"

# Each activation may saturate this many times what the gate saw, and this many steps more.
_SATURATION_SLACK = 2.0, 0.01


class LoadedRoute:
    def __init__(
        self,
        route: Route,
        folder: Path,
        device: torch.device,
        threads: int | None,
        memory: int,
        root: nn.Module | None = None,
        prefix: str = "",
        watch: Watch | None = None,
    ) -> None:
        """Parts, and an engine that is a copy, need the `root`, and in a worker its `watch`.

        The names of a part's files have a `prefix`.
        """
        self.route, self.device = route, device
        self._parts = [
            LoadedRoute(
                part.route,
                folder,
                device,
                threads,
                memory // len(route.parts),
                None if root is None else unwrapped(root).get_submodule(part.path),
                f"{number}.",
                watch,
            )
            for number, part in enumerate(route.parts)
        ]
        self.runner: Runner
        self.measures_saturation = False
        if len(route.whole) > 1:
            self.runner = BySize(*self._parts)
        elif self._parts and root is not None:
            self.runner = PartsRunner(route, root, self._parts, device)
        else:
            backend, callee = backends.get(route.backend), None
            if backend.needs == "module" and root is not None:
                callee = callee_of(route, root, device, watch)
            self.runner = open_runner(
                route.backend,
                folder / f"{prefix}{backend.engine_file}",
                device=device,
                threads=threads,
                limits=route.envelope.limits,
                padding=route.padding,
                memory=memory,
                callee=callee,
            )
            self.measures_saturation = _measures_saturation(route, self.runner)
        self._dtypes: list[torch.dtype] = [getattr(torch, name) for name in route.outputs.dtypes]
        self._admitted: dict[Shapes, bool] = {}
        self.take(route)
        self.meter: Callable[[np.ndarray], None] | None = None
        """While the gate has set this, it is told each call's saturation, and none is declined."""

    def take(self, route: Route) -> None:
        """Go by what the gate has found. The route must have the same id."""
        self.route = route
        self.decisions = Decisions(route.outputs, route.margin_errors)
        self._cutter = route.cut and Cutter(route.cut, route.envelope.layout, route.fillers)
        times, more = _SATURATION_SLACK
        self._saturation = times * np.array(route.saturation) + more if route.saturation else None

    def run(self, inputs: Sequence[Tensor], shapes: Shapes, then: Then | None = None) -> Any:
        """As `Runner.run`, with outputs in the original's dtypes."""
        self._admit(shapes)
        route, cutter = self.route, self._cutter
        mask = None if route.outputs.mask is None else inputs[route.outputs.mask]
        if cutter:
            inputs, length = cutter.cut(inputs)
            shapes = tuple([tensor.shape for tensor in inputs])
            self._admit(shapes)
        saturation = None

        def restore(outputs: list[Tensor]) -> Any:
            nonlocal mask, saturation
            if self.measures_saturation:
                saturation = to_host(outputs.pop())
            if mask is not None and mask.is_cuda:
                mask = to_host(mask)
            if cutter:
                outputs = cutter.fill(outputs, length)
            for index, dtype in enumerate(self._dtypes):
                if outputs[index].dtype is not dtype:
                    outputs[index] = outputs[index].to(dtype)
            return then(outputs) if then else outputs

        if route.row_by_row and (rows := next(shape[0] for shape in shapes if shape)) > 1:
            result = restore(self._row_by_row(inputs, rows))
        elif route.run_cost and cutter and (joined := self._in_parts(cutter, inputs, length)):
            result = restore(joined)
        else:
            result = self.runner.run(inputs, shapes, restore)
        if mask is not None and not self._is_proved(mask.numpy()):
            raise Declined(ODD_MASK)
        if saturation is not None:
            if self.meter:
                self.meter(saturation.numpy())
            elif self._saturation is not None and (saturation.numpy() > self._saturation).any():
                raise Declined(SATURATED)
        return result

    def _is_proved(self, mask: np.ndarray) -> bool:
        """What attention makes of a row with no real position depends on its kernel."""
        if self.route.trailing_padding:
            return has_trailing_padding(mask)
        return bool((len(mask) == 1 and mask.item(0)) or mask.any(axis=1).all())

    def _row_by_row(self, inputs: Sequence[Tensor], rows: int) -> list[Tensor]:
        calls = ([t[row : row + 1] if t.ndim else t for t in inputs] for row in range(rows))
        return [torch.cat(parts) for parts in zip_equal(*map(self.runner.run, calls))]

    def _in_parts(self, cutter: Cutter, inputs: Sequence[Tensor], length: int) -> list[Tensor]:
        """The runner's outputs, or none if the call is to be run whole."""
        split = cutter.split(inputs, self.route.run_cost)
        parts = [cutter.cut(part)[0] for part in split.parts] if split else []
        if not split or not all(self._admits(tuple([t.shape for t in part])) for part in parts):
            return []
        outputs = [self.runner.run(part) for part in parts]
        if not self.measures_saturation:
            return cutter.join(split, outputs, length)
        saturation = torch.stack([part.pop() for part in outputs]).amax(0)
        return [*cutter.join(split, outputs, length), saturation]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.run(inputs, tuple([tensor.shape for tensor in inputs]))

    def _admit(self, shapes: Shapes) -> None:
        if not self._admits(shapes):
            raise Declined(OUTSIDE_PROFILES)

    def _admits(self, shapes: Shapes) -> bool:
        admitted = self._admitted.get(shapes)
        if admitted is None:
            if len(self._admitted) >= MAX_SHAPES:
                self._admitted.clear()
            admitted = self._admitted[shapes] = self.route.envelope.admits(shapes)
        return admitted

    def warm(self) -> None:
        """Run every profile once, on values that the guards allow."""
        if self._parts:  # Made-up inputs might lead the root's own code anywhere.
            for part in self._parts:
                part.warm()
            return
        dtypes = structure.dtypes(self.route.signature.arguments)
        for example in self.route.envelope.examples():
            inputs = [
                torch.full(shape, value, dtype=dtype, device=self.device)
                for (shape, value), dtype in zip_equal(example, dtypes)
            ]
            with contextlib.suppress(Declined):
                self(inputs)

    def close(self) -> None:
        self.runner.close()


def _measures_saturation(route: Route, runner: Runner) -> bool:
    """Raises ServeTuneError if the engine's other tensors are not the route's."""
    wanted = [*route.signature.names, *output_names(route)]
    found = [*runner.input_names, *runner.output_names]
    if found not in (wanted, [*wanted, SATURATION]):
        raise ServeTuneError(f"The engine has tensors {found} where {wanted} were exported.")
    return found != wanted
