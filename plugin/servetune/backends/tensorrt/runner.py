"""Runs a TensorRT engine on torch's CUDA tensors, on the caller's stream."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from servetune.backends.cuda.graph import Graph, Seat
from servetune.backends.cuda.guards import Extremes
from servetune.backends.cuda.streams import streams_of
from servetune.backends.runner import CLOSED, Declined, Limits, Then
from servetune.backends.tensorrt.engine import LoadedEngine, enqueue, load_weights, plan_paths
from servetune.backends.tensorrt.library import trt
from servetune.errors import ServeTuneError, one_line
from servetune.traffic.drift import OUTSIDE_PROFILES
from servetune.traffic.layout import Shapes
from servetune.traffic.padding import Padding
from servetune.traffic.profile import tightest

MAX_GRAPHS = 32
_SIGHTINGS = 8  # calls of one shape before it earns a graph
_MAX_SHAPES = 4096
_BREATH = 0.01
_NO_GRAPHS = ".nographs"  # the file beside a plan whose capture failed in the builder

log = logging.getLogger("servetune")
_capturing = threading.Lock()


class TensorRTRunner:
    """See `Runner`.

    A call replays the graph of its padded or exact shape if there is one, and otherwise enqueues
    the engine with the tightest profile. Graphs for frequent shapes are captured by `maintain`,
    up to MAX_GRAPHS and `memory` bytes. Work is ordered on the caller's current stream, and a
    call ends with its one synchronization, so the next call may come from any stream.

    After one failed capture no other is tried: not here, nor by whoever loads the saved cache.
    """

    def __init__(
        self,
        plan: Path,
        device: torch.device | str,
        limits: Limits | None,
        padding: Padding | None,
        memory: int,
    ) -> None:
        index = torch.device(device).index
        self._index = torch.cuda.current_device() if index is None else index
        self._device = torch.device("cuda", self._index)
        self._limits, self._padding, self._memory = limits, padding, memory
        self._lock = threading.Lock()
        self._closed = self._never_capturable = False
        self._graphs: dict[Shapes, Graph] = {}
        self._seats: dict[Shapes, Seat] = {}
        self._profile_of: dict[Shapes, int | None] = {}
        self._sightings: Counter[Shapes] = Counter()
        self._no_graphs = plan.name + _NO_GRAPHS
        self._capturable = not plan.with_name(self._no_graphs).exists()
        self._contexts: dict[int, trt.IExecutionContext] = {}
        with torch.cuda.device(self._index), torch.inference_mode(False):
            self._streams = streams_of(self._device)
            self._load(plan)

    def _load(self, plan: Path) -> None:
        weights = load_weights(plan, self._streams.main)
        self._engines = [LoadedEngine(path, weights) for path in plan_paths(plan) or [plan]]
        first = self._engines[0]
        self.input_names: Sequence[str] = first.inputs
        self.output_names: Sequence[str] = first.outputs
        self._profiles = [profile for engine in self._engines for profile in engine.profiles]
        self._owners = [(e, index) for e in self._engines for index in range(len(e.profiles))]
        self._extremes = None
        if self._limits is not None:
            dtypes = [first.dtypes[name] for name in (*first.inputs, *first.outputs)]
            self._extremes = Extremes(dtypes, self._limits, self._device)

        padding = self._padding
        buckets = [padding.layout.shapes(sizes) for sizes in padding.buckets] if padding else []
        # A profile that is just one bucket needs no context besides that of its graph.
        plain = {
            number: self._owners[number]
            for number, profile in enumerate(self._profiles)
            if any(r.min != r.max for r in profile.values())
            or tuple(r.opt for r in profile.values()) not in buckets
        }
        needed = max([1, *(engine.scratch_bytes(index) for engine, index in plain.values())])
        self._scratch = torch.empty(needed, dtype=torch.uint8, device=self._device)
        with _capturing:
            for number, (engine, index) in plain.items():
                context = engine.context(index, self._streams.main, specialize=False)
                context.set_device_memory(self._scratch.data_ptr(), needed)
                self._contexts[number] = context
        for shapes in buckets:
            self._capture(shapes)

    def _profile_for(self, shapes: Shapes) -> int | None:
        return tightest(self._profiles, dict(zip(self.input_names, shapes, strict=True)))

    def run(
        self, inputs: Sequence[torch.Tensor], shapes: Shapes | None = None, then: Then | None = None
    ) -> Any:
        shapes = shapes or tuple(tensor.shape for tensor in inputs)
        with self._lock:
            if self._closed:
                raise Declined(CLOSED)
            seat = self._seats.get(shapes) or self._find_seat(shapes)
            if seat is None:
                with torch.cuda.device(self._index):
                    outputs = self._enqueue(inputs, shapes, torch.cuda.current_stream())
                extremes = self._extremes
            else:
                torch._foreach_copy_(seat.inputs, list(inputs))
                seat.graph.replay()
                outputs = [t.clone(memory_format=torch.contiguous_format) for t in seat.outputs]
                extremes = seat.graph.extremes
            try:
                result = then(outputs) if then else outputs
            finally:
                torch.cuda.current_stream(self._index).synchronize()
            if extremes:
                extremes.check()
        return result

    def _find_seat(self, shapes: Shapes) -> Seat | None:
        if shapes in self._profile_of and shapes not in self._graphs:
            return None
        if shapes in self._graphs:
            seat = self._graphs[shapes].seat(shapes)
        elif self._padding and (bucket := self._padding.bucket(shapes)):
            seat = self._graphs[bucket].seat(shapes, self._padding.windows(shapes))
        else:
            _remember(self._profile_of, shapes, self._profile_for(shapes))
            return None
        _remember(self._seats, shapes, seat)
        return seat

    def _enqueue(
        self, inputs: Sequence[torch.Tensor], shapes: Shapes, stream: torch.cuda.Stream
    ) -> list[torch.Tensor]:
        profile = self._profile_of[shapes]
        if profile is None:
            raise Declined(OUTSIDE_PROFILES)
        _remember(self._sightings, shapes, self._sightings[shapes] + 1)
        engine = self._owners[profile][0]
        bound = [
            _bindable(tensor, engine.dtypes[name], self._device)
            for name, tensor in zip(engine.inputs, inputs, strict=True)
        ]
        outputs = engine.bind(self._contexts[profile], bound)
        enqueue(self._contexts[profile], stream)
        if self._extremes:
            self._extremes.measure([*bound, *outputs])
            self._extremes.download()
        return outputs

    def maintain(self) -> bool:
        with self._lock:
            frequent = self._sightings.most_common(1)
        used = sum(graph.size for graph in self._graphs.values())
        full = len(self._graphs) >= MAX_GRAPHS or used >= self._memory
        if self._closed or full or not (self._capturable and frequent):
            return False
        shapes, calls = frequent[0]
        if calls < _SIGHTINGS:
            return False
        self._give_graph(shapes)
        return True

    def try_capture(self) -> None:
        """Find out now, on the shapes of an earlier call, whether the engine can be captured."""
        if self._sightings and not self._graphs:
            self._give_graph(next(iter(self._sightings)))

    def _give_graph(self, shapes: Shapes) -> None:
        try:
            if shapes not in self._graphs:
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
        profile = self._profile_for(shapes)
        if profile is None:
            raise ServeTuneError(f"No profile of the engine holds shapes {shapes}.")
        mask = self._padding.mask if self._padding else None
        with _capturing:
            graph = Graph(
                *self._owners[profile], shapes, self._limits, mask, self._streams, self._capturable
            )
        if graph.failure:
            self._stop_capturing(graph.failure)
            self._never_capturable |= "memory" not in graph.failure.lower()
        self._graphs[shapes] = graph

    def memory_for(self, shapes: Shapes) -> int:
        return self._graphs[shapes].size if shapes in self._graphs else 0

    def save_cache(self, folder: Path) -> None:
        for engine in self._engines:
            engine.save_kernels(folder)
        if self._never_capturable:
            (folder / self._no_graphs).write_text("A capture of this engine failed.\n")

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._seats.clear()
        with torch.cuda.device(self._index):
            self._owners.clear()
            # Each destructor holds the interpreter, so requests get a turn between two.
            for held in (self._graphs, self._contexts):
                while held:
                    held.popitem()
                    time.sleep(_BREATH)
            while self._engines:
                for _ in self._engines.pop().free():
                    time.sleep(_BREATH)
            del self._scratch, self._extremes


def _bindable(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """TensorRT is given only an address, of dense memory that starts on a 256-byte boundary.

    It reads its own dtype there, which for a float64 input is float32.
    """
    tensor = tensor.to(device, dtype)
    if tensor.is_contiguous() and tensor.data_ptr() % 256 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _remember(cache: dict[Shapes, Any], shapes: Shapes, value: Any) -> None:
    if len(cache) >= _MAX_SHAPES and shapes not in cache:
        del cache[next(iter(cache))]
    cache[shapes] = value
