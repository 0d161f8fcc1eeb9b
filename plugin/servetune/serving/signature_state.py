"""A worker's state for one signature: what the request thread leaves for the background."""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from servetune.model.decisions import Decisions, Seen
from servetune.model.route import LoadedRoute
from servetune.model.structure import Node, build, flatten
from servetune.model.watch import Watch
from servetune.serving.close_calls import CloseCalls
from servetune.traffic.layout import Shapes
from servetune.traffic.rarity import Rarity
from servetune.traffic.signature import Signature

PENDING_CALLS = 256
PENDING_BYTES = 64 * 2**20
WITNESSED_CALLS = 32

_RARE_SHARE = 0.25  # the most that rare outcomes add to the sample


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
    weight: float = 1.0
    """How much it was favoured."""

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
    """An adopted route. Assigning one to `SignatureState.live` is the swap."""

    engine: str
    loaded: LoadedRoute
    result: Node


@dataclass(eq=False)
class SignatureState:
    """The request thread writes counters and appends to queues; it never takes a lock."""

    signature: Signature
    arguments: Node
    forward: Callable[..., Any]
    watch: Watch
    close_calls: CloseCalls | None

    def __post_init__(self) -> None:
        self.id = self.signature.id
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
        self.witnessed: deque[Capture] | None = None
        """While a baked engine is on probation, every such call goes here too."""
        self.shadows: deque[tuple[Live, Capture]] = deque(maxlen=32)
        self.shadow_share = 0.0

        self.decisions: Decisions | None = None
        """How to read the original's outputs."""
        self._outcomes: defaultdict[str, Rarity] = defaultdict(lambda: Rarity(_RARE_SHARE))
        self._margins = Rarity(1.0)

    def weigh(self, seen: Seen) -> float:
        """Count a call's outcomes, and return its weight in the sample."""
        weight = 1.0
        for reading, outcomes in seen.outcomes:
            weight = max(weight, self._outcomes[reading].weigh(set(outcomes)))
        return weight

    def oddness(self, shapes: Shapes, seen: Seen | None, weight: float) -> float:
        """How much more a call deserves a shadow check, by its shapes, outcomes and margin."""
        oddness = self.calls / ((self.counts.get(shapes, 1) * len(self.counts)) or 1)
        if seen is not None:
            band = math.frexp(seen.margin)[1]
            oddness = max(oddness, self._margins.weigh((band,)), (weight - 1) / _RARE_SHARE)
        return oddness

    def wants(self, draw: float, weight: float = 1.0) -> bool:
        return bool(draw ** (1 / weight) >= self.least_draw)

    @property
    def has_room(self) -> bool:
        return self.room > 0 and self.room_bytes > 0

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
