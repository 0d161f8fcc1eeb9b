"""AOTInductor on an NVIDIA GPU. The builder compiles, and a worker only loads."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection
from pathlib import Path

import torch

from servetune import versions
from servetune.backends.inductor.doctor import missing_tool
from servetune.backends.inductor.engine import PACKAGE, Description, Package
from servetune.backends.interface import Backend, Order, Recipe, Source
from servetune.errors import Untunable

_FP16, _FP8 = Recipe("inductor-fp16", "fp16", 8), Recipe("inductor-fp8", "fp8", 9, calibrated=True)


class Inductor(Backend):
    name, engine_file, endings, needs = "inductor", PACKAGE, (), "program"
    replays = True
    recipes = _FP16, _FP8

    def release(self) -> str:
        if versions.traces() or importlib.util.find_spec("triton") is None:
            least = versions.dotted(versions.EXPORTING_TORCH)
            what = f"The inductor backend needs torch {least} or later, with Triton."
            raise Untunable(what, "Install such a build of PyTorch.", "backend", self.name)
        # A package's host code is compiled for the builder's CPU.
        return f"inductor {torch.__version__} {torch.backends.cpu.get_cpu_capability()}"

    def candidates(self, source: Source, wanted: Collection[str]) -> list[Recipe]:
        if lack := missing_tool():
            return [recipe._replace(impossible=f"it needs {lack}") for recipe in self.recipes]
        if torch.cuda.get_device_capability(source.device) >= (8, 9):
            return [_FP16, _FP8]
        lacking = _FP8._replace(impossible="it needs a GPU of compute capability 8.9")
        return [_FP16, lacking] if "fp8" in wanted else [_FP16]

    def build(self, order: Order) -> None:
        from servetune.backends.inductor.compiling import compile_package

        compile_package(order)

    def sensitive_layers(self, order: Order, seconds: float) -> list[str]:
        from servetune.backends.inductor.study import Study

        return Study(order).most_sensitive(seconds)

    def load(self, engine: Path, device: str, threads: int) -> Package:
        return Package(engine, torch.device(device))

    def packs(self, engine: Path) -> bool:
        return Description.beside(engine).packing is not None


BACKEND = Inductor()
