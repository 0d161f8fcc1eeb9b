"""A worker's state for one signature: what the request thread leaves for the background."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from servetune.model.route import LoadedRoute
from servetune.model.structure import Node, build, flatten
from servetune.traffic.layout import Shapes
from servetune.traffic.signature import Signature

PENDING_CALLS = 256
PENDING_BYTES = 64 * 2**20


class Capture(NamedTuple):
    """Copies of one call's tensors, still on their device."""

    time: float
    draw: float
    """The random number that let it in; infinite if it was let in regardless."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    result: Node | None
    """The structure of the original's result, if the outputs are the original's."""
    copied: Any
    """A CUDA event after the copies."""

    def wait(self) -> None:
        if self.copied is not None:
            self.copied.synchronize()

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.outputs))


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [(tensor.detach() if tensor.requires_grad else tensor).clone() for tensor in tensors]


def capture(
    inputs: list[Tensor], outputs: list[Tensor], result: Node | None = None, draw: float = 0.0
) -> Capture:
    """Of tensors that are already copies."""
    first = inputs[0]
    event = torch.cuda.current_stream(first.device).record_event() if first.is_cuda else None
    return Capture(time.time(), draw, inputs, outputs, result, event)


class Live(NamedTuple):
    """An adopted route. Assigning one to `Lane.live` is the swap."""

    engine: str
    loaded: LoadedRoute
    result: Node


class Lane:
    """The request thread writes counters and appends to queues; it never takes a lock."""

    def __init__(self, signature: Signature, arguments: Node, forward: Callable[..., Any]) -> None:
        self.signature, self.arguments, self.forward = signature, arguments, forward
        self.id = signature.id
        self.live: Live | None = None

        self.counts: defaultdict[Shapes, int] = defaultdict(int)
        self.calls = 0
        self.engine_calls = 0
        self.engine_errors = 0
        """Calls on which the engine raised and the original did not."""
        self.fallbacks: defaultdict[str, int] = defaultdict(int)

        self.pending: deque[Capture] = deque()
        self.room = PENDING_CALLS
        self.room_bytes = PENDING_BYTES
        self.least_draw = 0.0
        """A call is recorded if its random number is at least this."""
        self.forced_misses = 0
        """Turned-away calls that are still to be recorded whatever their number."""

        self.probes: deque[Capture] = deque(maxlen=8)
        """Recent calls with the original's answers, for spot checks."""
        self.shadows: deque[tuple[Live, Capture]] = deque(maxlen=32)
        self.shadow_share = 0.0

    def keep(self, captured: Capture) -> None:
        self.pending.append(captured)
        self.room -= 1
        self.room_bytes -= captured.size

    def replay(self, inputs: Sequence[Tensor]) -> tuple[Node, list[Tensor]]:
        """The original's answer. Only for a module that a builder has shown to be stateless."""
        args, kwargs = build(self.arguments, iter(inputs))
        autocast = self.signature.autocast
        dtype = getattr(torch, autocast) if autocast else None
        with torch.autocast(inputs[0].device.type, dtype, enabled=dtype is not None):
            result = self.forward(*args, **kwargs)
        outputs: list[Tensor] = []
        return flatten(result, outputs), outputs
