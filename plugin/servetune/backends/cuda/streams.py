"""The CUDA streams that engines use, and capturing work on them as a graph."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from servetune.backends.runner import IN_REQUEST
from servetune.versions import end_allocating_to_pool


class Streams(NamedTuple):
    main: torch.cuda.Stream
    """For loading, and for a first run before a capture."""
    side: torch.cuda.Stream
    """For what a graph runs beside the engine."""
    calls: torch.cuda.Stream
    """Stands in for the default stream. It is never captured."""


_streams: dict[torch.device, Streams] = {}
_spare: dict[torch.device, list[torch.cuda.Stream]] = {}
# In torch 2.11 the allocators keep a pointer to a graph whose capture failed.
_failed: list[torch.cuda.CUDAGraph] = []


def streams_of(device: torch.device) -> Streams:
    """The allocator caches memory for each stream, so every engine uses the same ones.

    They have a priority of their own, since torch hands out each stream again and again.
    """
    if device not in _streams:
        made = Streams(*(torch.cuda.Stream(device, priority=-1) for _ in Streams._fields))
        _streams.setdefault(device, made)
    return _streams[device]


class Captures:
    """Where one engine's graphs are made. They share their scratch memory, so they take turns.

    No other engine has its stream: cuBLAS keeps a workspace for each, which a graph goes on using.
    """

    def __init__(self, device: torch.device) -> None:
        self.turn = threading.Lock()
        """Held from a replay until it has ended."""
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        spare = _spare.setdefault(device, [])
        self._stream = spare.pop() if spare else torch.cuda.Stream(device, priority=-1)
        self.close = weakref.finalize(self, spare.append, self._stream)

    def capture(self, work: Callable[[torch.cuda.Stream], object]) -> torch.cuda.CUDAGraph:
        """The graph of what `work` enqueues, replayed once. A failure leaves torch usable."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            with IN_REQUEST:
                try:
                    _record(graph, self._pool, lambda: work(self._stream))
                except BaseException:
                    _failed.append(graph)
                    _recover(self._pool, self._device)
                    raise
            with self.turn:
                graph.replay()
                self._stream.synchronize()
        return graph


def _record(graph: torch.cuda.CUDAGraph, pool: Any, work: Callable[[], object]) -> None:
    # Not `torch.cuda.graph`: it synchronizes the device and empties the allocator's cache.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        work()
    finally:
        graph.capture_end()


def _recover(pool: Any, device: torch.device) -> None:
    """Do what `capture_end` skips when it raises in torch 2.11.

    The allocator would never again release cached memory. The generator would refuse every
    random number, until some capture ends well.
    """
    with contextlib.suppress(RuntimeError):  # later releases have done it
        end_allocating_to_pool(device.index, pool)
    _record(torch.cuda.CUDAGraph(), None, torch.empty(1, device=device).zero_)
