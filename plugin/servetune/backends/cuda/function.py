"""An engine that is a function of torch's tensors, and gets its memory from torch."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from servetune.backends.cuda.engine import Binding
from servetune.backends.runner import IN_REQUEST, OTHER_RESULT, Declined
from servetune.traffic.layout import Shapes
from servetune.versions import zip_equal


class FunctionEngine(ABC):
    """See `CudaEngine`. Nothing here needs a GPU."""

    device: torch.device
    input_names: Sequence[str]
    output_names: Sequence[str]
    dtypes: Sequence[torch.dtype]

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @abstractmethod
    def _compute(self, inputs: Sequence[Tensor], way: int) -> Sequence[Tensor]:
        """On the current stream, one call at a time. The results may have any dtype or strides."""

    @abstractmethod
    def _forget(self) -> None:
        """Let go of the weights."""

    def free(self) -> Iterator[None]:
        self._forget()
        yield
        with IN_REQUEST:  # Else torch keeps the graphs' scratch memory, and never uses it again.
            torch.cuda.empty_cache()

    def ways(self, inputs: Sequence[Tensor]) -> int:
        """As in `Binding`."""
        return 1

    def choose(self, inputs: Sequence[Tensor]) -> int:
        return 0

    def compute(self, inputs: Sequence[Tensor], way: int) -> Sequence[Tensor]:
        with self._lock, torch.no_grad():
            return self._compute(inputs, way)

    def prepare(self, fixed: Collection[Shapes]) -> None:
        return None

    def takes(self, shapes: Shapes) -> bool:
        return True

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        found = zip_equal(self.compute(inputs, self.choose(inputs)), self.dtypes[len(inputs) :])
        return [t.to(dtype, copy=True, memory_format=torch.contiguous_format) for t, dtype in found]

    def enqueue(
        self, inputs: Sequence[Tensor], shapes: Shapes, stream: torch.cuda.Stream
    ) -> list[Tensor]:
        return self.run(inputs)

    def bind(self, inputs: Sequence[Tensor], stream: torch.cuda.Stream) -> BoundFunction:
        return BoundFunction(self, inputs)

    def save_cache(self, folder: Path) -> None:
        return None


class BoundFunction(Binding):
    scratch_bytes = 0

    def __init__(self, engine: FunctionEngine, inputs: Sequence[Tensor]) -> None:
        self._engine, self._inputs = engine, inputs
        self.outputs, self.ways = engine.run(inputs), engine.ways(inputs)

    def choose(self) -> int:
        return self._engine.choose(self._inputs)

    def enqueue(self, stream: torch.cuda.Stream, way: int = 0) -> None:
        for output, found in zip_equal(self.outputs, self._engine.compute(self._inputs, way)):
            if found.shape != output.shape:  # it depends on the values, and would be broadcast
                raise Declined(OTHER_RESULT)
            output.copy_(found)

    def is_capturable(self, stream: torch.cuda.Stream) -> bool:
        return True
