"""A compiled package, loaded. Its weights are inputs, so that loading holds up no request."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from servetune.backends.cuda.function import FunctionEngine
from servetune.backends.cuda.streams import streams_of
from servetune.backends.inductor.packing import Packing, rooms
from servetune.data import Data

PACKAGE, WEIGHTS, DESCRIPTION = "model.pt2", "weights.safetensors", "package.json"


def beside(engine: Path, name: str) -> Path:
    """The files of a part's engine have a prefix."""
    return engine.with_name(engine.name.removesuffix(PACKAGE) + name)


class Description(Data):
    """The package takes the inputs, then a call's slots if it packs, and then the weights."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dtypes: tuple[str, ...]
    weights: tuple[str, ...]
    packing: Packing | None

    @classmethod
    def beside(cls, engine: Path) -> Description:
        return cls.model_validate_json(beside(engine, DESCRIPTION).read_bytes())


class Package(FunctionEngine):
    def __init__(self, engine: Path, device: torch.device) -> None:
        super().__init__()
        description = Description.beside(engine)
        self.device, self._packing = device, description.packing
        self.input_names, self.output_names = description.inputs, description.outputs
        self.dtypes = [getattr(torch, name) for name in description.dtypes]
        # On the default stream, a request would queue behind each weight's copy.
        apart = torch.cuda.stream(streams_of(device).main) if device.type == "cuda" else None
        file: Any
        with safetensors.safe_open(beside(engine, WEIGHTS), "pt") as file, apart or nullcontext():
            weights = map(file.get_tensor, description.weights)
            self._weights = [weight.to(device, copy=True) for weight in weights]
        # `aoti_load_package` would import the compiler, and run g++ to learn about the CPU.
        loader = vars(torch._C)["_aoti"].AOTIModelPackageLoader
        index = -1 if device.index is None else device.index
        self._loader = loader(str(engine), "model", True, 1, index)  # one thread can be captured

    def ways(self, inputs: Sequence[Tensor]) -> int:
        return len(rooms(inputs[self._packing.mask].numel())) if self._packing else 1

    def choose(self, inputs: Sequence[Tensor]) -> int:
        return self._packing.way(inputs) if self._packing else 0

    def _compute(self, inputs: Sequence[Tensor], way: int) -> Sequence[Tensor]:
        if self._packing:
            room = rooms(inputs[self._packing.mask].numel())[way]
            inputs = [*inputs, torch.arange(room, device=self.device)]
        outputs: list[Tensor] = self._loader.boxed_run([*inputs, *self._weights])
        return outputs

    def _forget(self) -> None:
        del self._loader, self._weights
