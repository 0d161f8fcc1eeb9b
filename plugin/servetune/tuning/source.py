"""What candidates are built from: the model in each form, and what calibration finds in it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch

from servetune.accuracy.rules import Rule
from servetune.backends.interface import Backend, Order, Recipe
from servetune.backends.onnx.graph import Feed
from servetune.backends.onnx.joining import join_products
from servetune.backends.onnx.session import saturates
from servetune.backends.onnx.simplify import simplify
from servetune.errors import ServeTuneError
from servetune.tuning.calibration.levelling import balance, smooth
from servetune.tuning.calibration.sensitivity import rank_nodes
from servetune.tuning.calibration.sets import CalibrationSet

Ranges = dict[str, tuple[float, float]]

_MOST_BATCHES = 64  # for levelling and ranking
_ONLY_ONNX = "This backend builds from a module, and not from ONNX. Choose another."


@dataclass(eq=False)
class ModelSource(ABC):
    """A backend's `Source`. Nothing is made until it is asked for, and nothing twice."""

    device: torch.device
    work: Path
    threads: int
    _ranked: dict[str | None, list[str]] = field(default_factory=dict, init=False)

    @property
    def has_few_lines(self) -> bool:
        return False

    @property
    def module(self) -> torch.nn.Module:
        raise ServeTuneError(_ONLY_ONNX)

    @property
    def program(self) -> Path:
        raise ServeTuneError(_ONLY_ONNX)

    @property
    @abstractmethod
    def graph(self) -> Path: ...

    @property
    @abstractmethod
    def feeds(self) -> Sequence[Feed] | CalibrationSet:
        """The calibration set."""

    @abstractmethod
    def ranges(self, recipe: Recipe) -> Ranges:
        """Of the activations in `float_graph`. Raises ServeTuneError if there is no data."""

    def order(self, backend: Backend, recipe: Recipe, engine: Path, **more: Any) -> Order:
        source, ranges, batches = self.work, None, None
        if backend.needs == "program":
            source, batches = self.program, self._batches("program")
        elif backend.needs == "graph":
            source = self.float_graph(recipe)
            batches = self._batches("graph") if recipe.reads_batches else None
            if recipe.calibrated:
                ranges = self.ranges(recipe)
            elif recipe.precision == "fp16":  # it can do without: they show what would overflow
                with contextlib.suppress(ServeTuneError):
                    ranges = self.ranges(recipe)
        return Order(
            recipe=recipe,
            source=source,
            engine=engine,
            converted=self.work / f"{backend.name}-{recipe.label}.onnx",
            ranges=ranges,
            batches=batches,
            device=str(self.device),
            threads=self.threads,
            **more,
        )

    def float_graph(self, recipe: Recipe) -> Path:
        """The graph that a recipe starts from."""
        if recipe.levelled is None:
            return self.tidy_graph
        path = self.work / f"{recipe.levelled}.onnx"
        if path.exists():
            return path
        if recipe.levelled == "balanced":
            balance(self.tidy_graph, path, self._few, 64 if saturates() else 127, self.threads)
        else:
            smooth(self.tidy_graph, path, self._few, self.threads)
        return path

    @functools.cached_property
    def tidy_graph(self) -> Path:
        """An equivalent one with less to do."""
        source = self.graph
        if self.device.type == "cpu" and simplify(source, path := self.work / "simple.onnx"):
            source = path
        return path if join_products(source, path := self.work / "joined.onnx") else source

    @property
    def _few(self) -> list[Feed]:
        return list(itertools.islice(self.feeds, _MOST_BATCHES))

    def _batches(self, form: str) -> Path:
        folder = self.work / f"calibration-{form}"
        if not folder.exists():
            feeds = self._feeds_of(form)
            folder.mkdir()
            for index, feed in enumerate(feeds):
                safetensors.numpy.save_file(feed, folder / f"{index:04}.safetensors")
        return folder

    def _feeds_of(self, form: str) -> Sequence[Feed] | CalibrationSet:
        return self.feeds

    def milder(
        self, backend: Backend, recipe: Recipe, rules: Sequence[Rule], seconds: float
    ) -> list[Recipe]:
        """A quantized recipe with more and more of its most sensitive layers left in float."""
        key = recipe.levelled if backend.needs == "graph" else backend.name
        if backend.needs != "graph":
            order = self.order(backend, recipe, self.work / backend.engine_file)
            self._ranked[key] = backend.sensitive_layers(order, seconds)
        elif key not in self._ranked:
            self._ranked[key] = rank_nodes(
                self.float_graph(recipe),
                self._few,
                self.ranges(recipe),
                rules,
                symmetric=backend.symmetric,
                threads=self.threads,
                seconds=seconds,
                work=self.work,
            )
        ranked = self._ranked[key]
        counts = sorted({max(1, round(share * len(ranked))) for share in (0.1, 0.25, 0.5)})
        return [
            recipe._replace(label=f"{recipe.label}-keep{count}", keep_float=tuple(ranked[:count]))
            for count in counts
            if count < len(ranked)
        ]
