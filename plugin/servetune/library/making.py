"""Candidates for a user's own program: one file that holds every profile, and has no guards."""

from __future__ import annotations

import functools
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from servetune.backends.interface import Backend, Order, Recipe
from servetune.backends.onnx import graph
from servetune.backends.options import BuildOptions
from servetune.errors import ServeTuneError
from servetune.library.given import Unguarded
from servetune.settings import Settings
from servetune.store.manifests import Artifact, Route
from servetune.store.records import CandidateReport
from servetune.traffic.envelope import Envelope
from servetune.traffic.layout import Layout
from servetune.traffic.padding import Padding
from servetune.traffic.profile import Profile
from servetune.tuning.calibration.scales import collect_ranges
from servetune.tuning.calibration.sets import CalibrationSet
from servetune.tuning.judging.gate import Gate
from servetune.tuning.judging.selection import Selection
from servetune.tuning.original.samples import Samples
from servetune.tuning.pipeline import Maker
from servetune.tuning.source import ModelSource, Ranges
from servetune.tuning.trial import Trial, run_trial

_OPSET = 18  # what levelling and scales by the row need


class FileSource(ModelSource):
    calibration: CalibrationSet | None = None
    method: tuple[str, float] = "max", 100
    newer_opset = False
    tidied = False
    """Else the graph keeps the names of its nodes and tensors, which a user may give."""

    def __init__(self, model: Path, device: torch.device, work: Path, threads: int) -> None:
        super().__init__(device, work, threads)
        self._model, self.name = model, model.name
        self.known: dict[str | None, Ranges] = {}
        """By the way of levelling."""

    @property
    def graph(self) -> Path:
        return self._model

    @functools.cached_property
    def tidy_graph(self) -> Path:
        if self.newer_opset:
            model, self._model = graph.load_model(self._model), self.work / "float" / self.name
            graph.raise_opset(model, _OPSET)
            self._model.parent.mkdir()
            graph.save_model(model, self._model)
        return super().tidy_graph if self.tidied else self._model

    @property
    def feeds(self) -> CalibrationSet:
        if self.calibration is None:
            raise ServeTuneError("This candidate needs calibration data. Give --calibration.")
        return self.calibration

    def ranges(self, recipe: Recipe) -> Ranges:
        if recipe.levelled not in self.known:
            method, percentile = self.method
            self.known[recipe.levelled] = collect_ranges(
                self.float_graph(recipe),
                self.feeds,
                method,
                percentile=percentile,
                threads=self.threads,
            )
        return self.known[recipe.levelled]


class FileMaker(Maker):
    samples: Samples
    """Set if there is a gate."""

    def __init__(
        self,
        backend: Backend,
        source: FileSource,
        name: str,
        profiles: Sequence[Sequence[Profile]],
        options: BuildOptions,
    ) -> None:
        """`profiles` are tried in turn, since headroom may pass the sizes that a model takes."""
        self.backend, self._source, self.name, self._options = backend, source, name, options
        self._profiles = list(dict.fromkeys(map(tuple, profiles))) or [()]
        self.orders: dict[str, Order] = {}
        """What was built, by label."""

    def build(self, recipe: Recipe) -> Order:
        folder, half_way = (Path(tempfile.mkdtemp(dir=self._source.work)) for _ in range(2))
        one_scale = recipe.shares_scales and not recipe.levelled
        order = self._source.order(
            self.backend, recipe, folder / self.name, options=self._options, one_scale=one_scale
        ).but(converted=half_way / self._source.name)
        for profiles in self._profiles:
            order = order.but(profiles=tuple(profile.to_dict() for profile in profiles))
            try:
                if recipe.reads_batches:
                    run_trial(Trial(backend=self.backend.name, order=order))
                else:
                    self.backend.build(order)
                break
            except ServeTuneError:
                if profiles is self._profiles[-1]:
                    raise
        self.orders[recipe.label] = order
        return order

    def make(self, recipe: Recipe, label: str, padding: Padding | None) -> tuple[Route, Path]:
        return self.route(recipe), self.build(recipe).engine.parent

    def route(self, recipe: Recipe) -> Route:
        return Route(
            signature=self.samples.signature,
            label=recipe.label,
            backend=self.backend.name,
            precision=recipe.precision,
            artifact=Artifact(id="", files={}, size=0),
            envelope=Envelope(layout=Layout(inputs={}), boxes=()),
            outputs=self.samples.outputs,
        )


class Choosing(Selection):
    """The selection, with its winners left in the work folder."""

    def __init__(
        self, gate: Gate, maker: FileMaker, threads: int, stage: Callable[[str], object]
    ) -> None:
        super().__init__(gate, Settings(close_calls=0), threads, stage)
        self._maker = maker

    def _load(self, route: Route, folder: Path) -> Unguarded:
        device = self.samples.original.device
        return Unguarded(route, folder / self._maker.name, device, self._threads)

    def _keep(self, route: Route, folder: Path) -> None:
        kept = shutil.copytree(folder, folder.with_suffix(".kept"))
        orders = self._maker.orders
        orders[route.label] = orders[route.label].but(engine=kept / self._maker.name)

    def _tell(self, report: CandidateReport) -> None:
        self.stage(f"{report.label}: {report.verdict}, {report.reason}")
