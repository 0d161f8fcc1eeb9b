"""PyTorch itself, on an NVIDIA GPU. It is ready in seconds, so it gives the first engine."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import torch

from servetune.backends.interface import Backend, Callee, Order, Recipe, Source
from servetune.backends.pytorch.engine import Description, PrivateCopy
from servetune.errors import Refusal


class PyTorch(Backend):
    name, engine_file, endings, needs = "pytorch", "copy.json", (), "module"
    replays = True
    recipes = (
        Recipe("pytorch-fp16", "fp16"),
        Recipe("pytorch-bf16", "bf16", unless=("fp16",)),
        Recipe("pytorch-fp32", "fp32", unless=("fp16", "bf16")),
    )

    def release(self) -> str:
        return f"pytorch {torch.__version__}"

    def candidates(self, source: Source, wanted: Collection[str]) -> list[Recipe]:
        recipes = [r._replace(unless=()) if wanted else r for r in self.recipes]
        if torch.cuda.get_device_capability(source.device) < (8, 0):
            recipes[1] = recipes[1]._replace(impossible="it needs a GPU of compute capability 8.0")
        return recipes

    def build(self, order: Order) -> None:
        description = Description(precision=order.recipe.precision, profiles=order.profiles)
        order.engine.write_text(description.model_dump_json())

    def load_beside(self, engine: Path, device: str, callee: Callee) -> PrivateCopy:
        description = Description.model_validate_json(engine.read_bytes())
        return PrivateCopy(description, torch.device(device), callee)

    def refuses_ranges(self) -> Refusal:
        """With no graph, a call runs the module's Python, and a new shape plans its kernels."""
        return Refusal("backend", "a copy is replayed only at fixed shapes", "use another backend")


BACKEND = PyTorch()
