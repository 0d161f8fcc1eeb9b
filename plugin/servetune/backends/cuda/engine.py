"""What a GPU's backend loads. Guards, padding, graphs and synchronization are the runner's."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch

from servetune.traffic.layout import Shapes


class Binding(Protocol):
    """An engine tied to input buffers. It may be made and run while the engine serves a call."""

    outputs: list[torch.Tensor]
    scratch_bytes: int
    ways: int = 1
    """In how many ways it can run. Each gets a graph, and the first is right for any inputs."""

    def choose(self) -> int:
        """The quickest way that is right for what the inputs now hold. It may wait for them."""
        return 0

    def enqueue(self, stream: torch.cuda.Stream, way: int = 0) -> None:
        """Fill `outputs` anew. Only the first time may it compile, which a capture forbids."""

    def is_capturable(self, stream: torch.cuda.Stream) -> bool:
        """False if a capture is known to fail. It has been enqueued once."""


class CudaEngine(Protocol):
    """It is given dense inputs of its own dtypes, which start on 256-byte boundaries.

    While it is given tensors, their stream is the current one, and so is its device.
    """

    device: torch.device
    input_names: Sequence[str]
    output_names: Sequence[str]
    dtypes: Sequence[torch.dtype]
    """Of the inputs, and then of the outputs."""

    def prepare(self, fixed: Collection[Shapes]) -> None:
        """Get ready for calls of all shapes but the `fixed` ones, which are only ever bound."""

    def takes(self, shapes: Shapes) -> bool:
        """Asked before each `enqueue` and `bind`, so it must be quick."""

    def enqueue(
        self, inputs: Sequence[torch.Tensor], shapes: Shapes, stream: torch.cuda.Stream
    ) -> list[torch.Tensor]:
        """Start a call, without waiting for it. The one before has ended. The outputs are new."""

    def bind(self, inputs: Sequence[torch.Tensor], stream: torch.cuda.Stream) -> Binding: ...

    def save_cache(self, folder: Path) -> None: ...

    def free(self) -> Iterator[None]:
        """Let go of one part at a time. Its bindings are gone."""
