"""TensorRT or TensorRT-RTX, on an NVIDIA GPU."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from servetune.backends.interface import Backend, Order, Recipe, Source
from servetune.backends.options import BuildOptions
from servetune.backends.tensorrt import library, modelopt
from servetune.backends.tensorrt.build import check_options
from servetune.backends.tensorrt.engine import weights_path
from servetune.errors import Refusal

_LEAST_CAPABILITY = {"fp8": (8, 9), "bf16": (8, 0)}


class TensorRT(Backend):
    name, engine_file, endings = "tensorrt", "model.plan", (".plan", ".engine", ".trt")
    needs_profiles = symmetric = True
    recipes = (
        Recipe("fp16", "fp16", 10),
        Recipe("bf16", "bf16", 10, unless=("fp16",)),
        Recipe("fp32", "fp32", 10, unless=("fp16", "bf16")),
        *(Recipe(p, p, 15, calibrated=True) for p in ("fp8", "int8")),
        *(Recipe(f"{p}-modelopt", p, 20, reads_batches=True, unless=(p,)) for p in ("fp8", "int8")),
    )

    def release(self) -> str:
        return library.describe()

    def candidates(self, source: Source, wanted: Collection[str]) -> list[Recipe]:
        capability, found = torch.cuda.get_device_capability(source.device), []
        for recipe in self.recipes:
            least = _LEAST_CAPABILITY.get(recipe.precision, (0, 0))
            if capability < least:
                reason = f"it needs a GPU of compute capability {least[0]}.{least[1]}"
                if recipe.label in wanted:
                    found.append(recipe._replace(impossible=reason))
            elif recipe.precision not in modelopt.WITHOUT_MODELOPT and not modelopt.is_installed():
                reason = f"it needs ModelOpt. {modelopt.remedy()}"
                found.append(recipe._replace(impossible=reason))
            else:
                named = wanted and not recipe.quantized
                found.append(recipe._replace(unless=()) if named else recipe)
        return found

    def build(self, order: Order) -> None:
        from servetune.backends.tensorrt.making import build_plans

        build_plans(order)

    def load(self, engine: Path, device: str, threads: int) -> Any:
        from servetune.backends.tensorrt.plans import Plans

        return Plans(engine, device)

    def builds_apart(self) -> bool:
        """`tensorrt` times kernels on the GPU."""
        return library.is_rtx()

    def check(self, options: BuildOptions) -> None:
        check_options(options)

    def refuses_ranges(self) -> Refusal | None:
        """In a range, TensorRT-RTX 1.4 compiles while a call waits, and is wrong at a few sizes."""
        refusal = Refusal("backend", "TensorRT-RTX is given only fixed shapes", "install tensorrt")
        return refusal if library.is_rtx() else None

    def shared_bytes(self, engine: Path) -> int:
        return weights_path(engine).stat().st_size if weights_path(engine).exists() else 0


BACKEND = TensorRT()
