"""Runs a GPU's engine on torch's tensors, on the caller's stream, between the guards."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from servetune.backends.cuda.engine import CudaEngine
from servetune.backends.cuda.graph import ALIGNMENT, Graph, Views
from servetune.backends.cuda.guards import Extremes
from servetune.backends.cuda.streams import Captures
from servetune.backends.padded import Seat, seating
from servetune.backends.runner import CLOSED, Declined, Limits, Then, between_requests
from servetune.errors import ServeTuneError, one_line
from servetune.traffic.counts import MAX_SHAPES
from servetune.traffic.drift import OUTSIDE_PROFILES
from servetune.traffic.layout import Shapes
from servetune.traffic.padding import Padding

MAX_GRAPHS = 32
_SIGHTINGS = 8  # calls of one shape before it earns a graph
_NO_GRAPHS = ".nographs"  # the file beside an engine whose capture failed in the builder

log = logging.getLogger("servetune")
_capturing = threading.Lock()


class CudaRunner:
    """See `Runner`.

    A call replays the graph of its padded or exact shape if there is one, and otherwise enqueues
    the engine. Graphs for frequent shapes are captured by `maintain`, up to MAX_GRAPHS and
    `memory` bytes. Work is ordered on the caller's current stream, and a call ends with its one
    synchronization, so the next call may come from any stream.

    After one failed capture no other is tried: not here, nor by whoever loads the saved cache.
    """

    def __init__(
        self,
        engine: CudaEngine,
        file: Path,
        limits: Limits | None,
        padding: Padding | None,
        memory: int,
    ) -> None:
        self._engine, self._index = engine, engine.device.index
        self.input_names, self.output_names = engine.input_names, engine.output_names
        self._limits, self._memory = limits, memory
        self._seat_of, self._mask = seating(padding), padding.mask if padding else None
        self._captures = Captures(engine.device)
        self._lock = self._captures.turn
        self._closed = self._never_capturable = False
        self.graphs: dict[Shapes, Graph] = {}
        self._views: dict[Shapes, Views] = {}
        self._sightings: Counter[Shapes] = Counter()
        self._no_graphs = file.name + _NO_GRAPHS
        self._capturable = not file.with_name(self._no_graphs).exists()
        buckets = [padding.layout.shapes(sizes) for sizes in padding.buckets] if padding else []
        with torch.cuda.device(self._index), torch.inference_mode(False):
            self._extremes = (
                None if limits is None else Extremes(engine.dtypes, limits, engine.device)
            )
            torch.cuda.current_stream().synchronize()  # the engine is loaded for any stream
            with _capturing:
                engine.prepare(buckets)
            for shapes in reversed(buckets):  # the largest one's scratch memory holds the others'
                self._capture(shapes)

    def run(
        self, inputs: Sequence[torch.Tensor], shapes: Shapes | None = None, then: Then | None = None
    ) -> Any:
        shapes = shapes or tuple(tensor.shape for tensor in inputs)
        with self._lock:
            if self._closed:
                raise Declined(CLOSED)
            views = self._views.get(shapes) or self._find_views(shapes)
            if views is None:
                with torch.cuda.device(self._index):
                    outputs = self._enqueue(inputs, shapes, torch.cuda.current_stream())
                extremes = self._extremes
            else:
                torch._foreach_copy_(views.inputs, list(inputs))
                views.graph.replay()
                outputs = [t.clone(memory_format=torch.contiguous_format) for t in views.outputs]
                extremes = views.graph.extremes
            try:
                result = then(outputs) if then else outputs
            finally:
                torch.cuda.current_stream(self._index).synchronize()
            if extremes:
                extremes.check()
        return result

    def _find_views(self, shapes: Shapes) -> Views | None:
        seat = Seat(shapes) if shapes in self.graphs else self._seat_of(shapes)
        if seat is None:
            return None
        _remember(self._views, shapes, self.graphs[seat.bucket].views(shapes, seat))
        return self._views[shapes]

    def _enqueue(
        self, inputs: Sequence[torch.Tensor], shapes: Shapes, stream: torch.cuda.Stream
    ) -> list[torch.Tensor]:
        engine = self._engine
        if not engine.takes(shapes):
            raise Declined(OUTSIDE_PROFILES)
        _remember(self._sightings, shapes, self._sightings[shapes] + 1)
        pairs = zip(inputs, engine.dtypes)
        bound = [_bindable(tensor, dtype, engine.device) for tensor, dtype in pairs]
        outputs = engine.enqueue(bound, shapes, stream)
        if self._extremes:
            self._extremes.measure([*bound, *outputs])
            self._extremes.download()
        return outputs

    def maintain(self) -> bool:
        with self._lock:
            frequent = self._sightings.most_common(1)
        used = sum(graph.size for graph in self.graphs.values())
        full = len(self.graphs) >= MAX_GRAPHS or used >= self._memory
        if self._closed or full or not (self._capturable and frequent):
            return False
        shapes, calls = frequent[0]
        if calls < _SIGHTINGS:
            return False
        self._give_graph(shapes)
        return True

    def _give_graph(self, shapes: Shapes) -> None:
        try:
            if shapes not in self.graphs:
                with torch.cuda.device(self._index):
                    self._capture(shapes)
        except (RuntimeError, ServeTuneError) as error:
            self._stop_capturing(one_line(error))
        with self._lock:
            self._sightings.pop(shapes, None)

    def _stop_capturing(self, reason: str) -> None:
        self._capturable = False
        log.warning("servetune: this engine gets no further CUDA graphs: %s", reason)

    def _capture(self, shapes: Shapes) -> None:
        if not self._engine.takes(shapes):
            raise ServeTuneError(f"No profile of the engine holds shapes {shapes}.")
        with _capturing:
            captures = self._captures if self._capturable else None
            graph = Graph(self._engine, shapes, self._limits, self._mask, captures)
        if graph.failure:
            self._stop_capturing(graph.failure)
            self._never_capturable |= "memory" not in graph.failure.lower()
        self.graphs[shapes] = graph

    def memory_for(self, shapes: Shapes) -> int:
        return self.graphs[shapes].size if shapes in self.graphs else 0

    def save_cache(self, folder: Path) -> None:
        if self._sightings and not self.graphs:  # If a capture must fail, then not in a worker.
            self._give_graph(next(iter(self._sightings)))
        self._engine.save_cache(folder)
        if self._never_capturable:
            (folder / self._no_graphs).write_text("A capture of this engine failed.\n")

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._views.clear()
        with torch.cuda.device(self._index):
            between_requests(self._free())
        self._captures.close()

    def _free(self) -> Iterator[None]:
        while self.graphs:
            self.graphs.popitem()
            yield
        yield from self._engine.free()
        del self._extremes


def _bindable(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An engine may take only an address, and read its own dtype there: float32 for float64."""
    tensor = tensor.to(device, dtype)
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _remember(cache: dict[Shapes, Any], shapes: Shapes, value: Any) -> None:
    if len(cache) >= MAX_SHAPES and shapes not in cache:
        del cache[next(iter(cache))]
    cache[shapes] = value
