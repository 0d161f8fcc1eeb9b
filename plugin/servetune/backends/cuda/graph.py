"""One CUDA graph: an engine at fixed shapes, with its guards, on buffers of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from servetune.backends.cuda.engine import CudaEngine
from servetune.backends.cuda.guards import Extremes
from servetune.backends.cuda.streams import Captures, streams_of
from servetune.backends.padded import Seat, blank, corner
from servetune.backends.runner import Limits
from servetune.errors import ServeTuneError, one_line
from servetune.traffic.layout import Shapes
from servetune.versions import zip_equal

ALIGNMENT = 256


class Graph:
    """Between replays the input buffers hold padding: the graph's last step puts it back, and a
    call that is smaller than the graph copies in only its own corner.

    Where nothing may or can be captured, `replay` enqueues the same steps one by one.
    """

    def __init__(
        self,
        engine: CudaEngine,
        shapes: Shapes,
        limits: Limits | None,
        mask: int | None,
        captures: Captures | None,
    ) -> None:
        device = self._device = engine.device
        stream, side, _ = streams_of(device)
        self.failure: str | None = None
        """Why the capture failed, if it was tried and did."""
        with torch.inference_mode(False), torch.cuda.stream(stream):
            self._memory, self.inputs = _packed(shapes, engine.dtypes[: len(shapes)], device)
            blank(self.inputs, mask, limits)
            self._blank = self._memory.clone()
            self.binding = engine.bind(self.inputs, stream)
            self.extremes = None if limits is None else Extremes(engine.dtypes, limits, device)

            for way in range(self.binding.ways):
                self._enqueue(stream, side, way)  # compiles and allocates, which a capture may not
            stream.synchronize()
            self.captured: list[torch.cuda.CUDAGraph] | None = None
            reserved = torch.cuda.memory_reserved(device)
            if captures and self.binding.is_capturable(stream):
                self.captured = self._capture(captures, stream, side)
        scratch = self.binding.scratch_bytes + max(0, torch.cuda.memory_reserved(device) - reserved)
        self.size = scratch + sum(
            t.nbytes for t in (self._memory, self._blank, *self.binding.outputs)
        )

    def _capture(
        self, captures: Captures, stream: torch.cuda.Stream, side: torch.cuda.Stream
    ) -> list[torch.cuda.CUDAGraph] | None:
        """None if it cannot be done, as with a branch on values."""
        try:
            return [
                captures.capture(functools.partial(self._enqueue, side=side, way=way))
                for way in range(self.binding.ways)
            ]
        except (RuntimeError, ServeTuneError) as error:
            self.failure = one_line(error)
            self._enqueue(stream, side)  # If the binding did not survive, no call should find out.
            stream.synchronize()
            return None

    def replay(self) -> None:
        """Run on the caller's current stream."""
        way = self.binding.choose()
        if self.captured is not None:
            self.captured[way].replay()
            return
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            try:
                self._enqueue(stream, stream, way)
            except BaseException:
                self._memory.copy_(self._blank)  # or this call's values would be the next's padding
                stream.synchronize()
                raise

    def _enqueue(self, stream: torch.cuda.Stream, side: torch.cuda.Stream, way: int = 0) -> None:
        """The guards and the reset run beside the engine, not before and after it."""
        side.wait_stream(stream)
        if self.extremes:
            with torch.cuda.stream(side):
                self.extremes.measure(self.inputs)
        self.binding.enqueue(stream, way)
        measured = side.record_event()
        side.wait_stream(stream)
        with torch.cuda.stream(side):
            self._memory.copy_(self._blank)
        if self.extremes:
            self.extremes.measure(self.binding.outputs, first=len(self.inputs))
            stream.wait_event(measured)
            self.extremes.download()
        stream.wait_stream(side)

    def views(self, shapes: Shapes, seat: Seat) -> Views:
        with torch.inference_mode(False):
            inputs = list(map(corner, self.inputs, shapes))
            return Views(self, inputs, seat.own(self.binding.outputs))


class Views(NamedTuple):
    """The parts of a graph's buffers that belong to calls of one shape."""

    graph: Graph
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


def _packed(
    shapes: Shapes, dtypes: Sequence[torch.dtype], device: torch.device
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Tensors in one block of memory, so that one copy resets them all."""
    sizes = [math.prod(shape) * t.itemsize for shape, t in zip_equal(shapes, dtypes)]
    rooms = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
    memory = torch.zeros(sum(rooms), dtype=torch.uint8, device=device)
    parts = zip_equal(memory.split(rooms), sizes, dtypes, shapes)
    return memory, [part[:size].view(dtype).view(shape) for part, size, dtype, shape in parts]
