"""One CUDA graph: an engine at fixed shapes, with its guards, on buffers of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from servetune.backends.cuda.guards import Extremes
from servetune.backends.cuda.streams import Streams, capture
from servetune.backends.runner import Limits
from servetune.backends.tensorrt.engine import LoadedEngine, enqueue
from servetune.backends.tensorrt.library import is_rtx
from servetune.errors import ServeTuneError, one_line
from servetune.traffic.layout import Shapes

_ALIGNMENT = 256


class Graph:
    """TensorRT forbids changing a captured context, so each graph has one to itself.

    Between replays the input buffers hold padding: the graph's last step puts it back, and a
    call that is smaller than the graph copies in only its own corner.

    Where nothing may or can be captured, `replay` enqueues the same steps one by one.
    """

    def __init__(
        self,
        engine: LoadedEngine,
        profile: int,
        shapes: Shapes,
        limits: Limits | None,
        mask: int | None,
        streams: Streams,
        capturable: bool,
    ) -> None:
        stream, side = streams.main, streams.side
        self.failure: str | None = None
        """Why the capture failed, if it was tried and did."""
        device = stream.device
        with torch.inference_mode(False), torch.cuda.stream(stream):
            dtypes = [engine.dtypes[name] for name in engine.inputs]
            self._memory, self.inputs = _packed(shapes, dtypes, device)
            for tensor, (low, high) in zip(self.inputs, limits or (), strict=False):
                tensor.fill_(min(max(0, low), high))
            if mask is not None:
                self.inputs[mask][:, 0] = 1
            self._blank = self._memory.clone()

            self._context = engine.context(profile, stream, specialize=True)
            self.outputs = engine.bind(self._context, self.inputs)
            needed = max(1, self._context.update_device_memory_size_for_shapes())
            self._scratch = torch.empty(needed, dtype=torch.uint8, device=device)
            self._context.set_device_memory(self._scratch.data_ptr(), needed)
            self.extremes = None
            if limits is not None:
                self.extremes = Extremes(
                    [*dtypes, *(t.dtype for t in self.outputs)], limits, device
                )

            self._enqueue(stream, side)  # compiles and allocates, which a capture may not
            stream.synchronize()
            self._graph = self._capture(stream, side) if capturable else None
        self.size = needed + 2 * self._memory.nbytes + sum(t.nbytes for t in self.outputs)
        self._device = device

    def _capture(
        self, stream: torch.cuda.Stream, side: torch.cuda.Stream
    ) -> torch.cuda.CUDAGraph | None:
        """None if it cannot be done, as with a branch on values. Only TensorRT-RTX can be asked."""
        if is_rtx() and not self._context.is_stream_capturable(stream.cuda_stream):
            return None
        try:
            graph = capture(lambda: self._enqueue(stream, side), stream.device)
        except (RuntimeError, ServeTuneError) as error:
            self.failure = one_line(error)
            self._enqueue(stream, side)  # If the context did not survive, no call should find out.
            stream.synchronize()
            return None
        graph.replay()
        stream.synchronize()
        return graph

    def replay(self) -> None:
        """Run on the caller's current stream."""
        if self._graph is not None:
            self._graph.replay()
            return
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            self._enqueue(stream, stream)

    def _enqueue(self, stream: torch.cuda.Stream, side: torch.cuda.Stream) -> None:
        """The guards and the reset run beside the engine, not before and after it."""
        side.wait_stream(stream)
        if self.extremes:
            with torch.cuda.stream(side):
                self.extremes.measure(self.inputs)
        enqueue(self._context, stream)
        measured = side.record_event()
        side.wait_stream(stream)
        with torch.cuda.stream(side):
            self._memory.copy_(self._blank)
        if self.extremes:
            self.extremes.measure(self.outputs, first=len(self.inputs))
            stream.wait_event(measured)
            self.extremes.download()
        stream.wait_stream(side)

    def seat(self, shapes: Shapes, windows: Sequence[tuple[slice, ...]] | None = None) -> Seat:
        """Where a call of these shapes sits in the buffers."""
        with torch.inference_mode(False):
            corners = [tuple(map(slice, shape)) for shape in shapes]
            inputs = [t[corner] for t, corner in zip(self.inputs, corners, strict=True)]
            if windows is None:
                return Seat(self, inputs, self.outputs)
            own = [t[window] for t, window in zip(self.outputs, windows, strict=False)]
            return Seat(self, inputs, own + self.outputs[len(own) :])  # and the saturation


class Seat(NamedTuple):
    graph: Graph
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


def _packed(
    shapes: Shapes, dtypes: Sequence[torch.dtype], device: torch.device
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Tensors in one block of memory, so that one copy resets them all."""
    sizes = [math.prod(shape) * t.itemsize for shape, t in zip(shapes, dtypes, strict=True)]
    rooms = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    memory = torch.zeros(sum(rooms), dtype=torch.uint8, device=device)
    parts = zip(memory.split(rooms), sizes, dtypes, shapes, strict=True)
    return memory, [part[:size].view(dtype).view(shape) for part, size, dtype, shape in parts]
