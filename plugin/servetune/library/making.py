"""Candidates for a user's own program: one file that holds every profile, and has no guards."""

from __future__ import annotations

import functools
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from servetune.backends.interface import Backend, Order, Recipe
from servetune.backends.onnx import graph
from servetune.backends.options import BuildOptions
from servetune.errors import ServeTuneError
from servetune.library.given import Batches, Unguarded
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
from servetune.tuning.pipeline import Maker
from servetune.tuning.source import ModelSource, Ranges
from servetune.tuning.trial import Trial, run_trial

_OPSET = 18  # what levelling and scales by the row need


@dataclass(eq=False)
class FileSource(ModelSource):
    model: Path
    calibration: CalibrationSet | None
    method: str
    percentile: float
    newer_opset: bool
    tidied: bool
    """Else the graph keeps the names of its nodes and tensors, which a user may give."""
    known: dict[str | None, Ranges] = field(default_factory=dict, init=False)
    """By the way of levelling."""

    @property
    def graph(self) -> Path:
        return self.model

    @functools.cached_property
    def tidy_graph(self) -> Path:
        if self.newer_opset:
            loaded, self.model = graph.load_model(self.model), self.work / "float" / self.model.name
            graph.raise_opset(loaded, _OPSET)
            self.model.parent.mkdir()
            graph.save_model(loaded, self.model)
        return super().tidy_graph if self.tidied else self.model

    @property
    def feeds(self) -> CalibrationSet:
        if self.calibration is None:
            raise ServeTuneError("This candidate needs calibration data. Give --calibration.")
        return self.calibration

    def ranges(self, recipe: Recipe) -> Ranges:
        if recipe.levelled not in self.known:
            model, feeds = self.float_graph(recipe), self.feeds
            self.known[recipe.levelled] = collect_ranges(
                model, feeds, self.method, percentile=self.percentile, threads=self.threads
            )
        return self.known[recipe.levelled]


@dataclass(eq=False)
class FileMaker(Maker):
    backend: Backend
    source: FileSource
    name: str
    profiles: Sequence[Sequence[Profile]]
    """They are tried in turn, since headroom may pass the sizes that a model takes."""
    options: BuildOptions
    samples: Batches = field(init=False, repr=False)
    """Set if there is a gate."""
    orders: dict[str, Order] = field(default_factory=dict)
    """What was built, by label."""

    def build(self, recipe: Recipe) -> Order:
        folder, half_way = (Path(tempfile.mkdtemp(dir=self.source.work)) for _ in range(2))
        one_scale = recipe.shares_scales and not recipe.levelled
        order = self.source.order(
            self.backend, recipe, folder / self.name, options=self.options, one_scale=one_scale
        ).but(converted=half_way / self.source.model.name)
        attempts = list(dict.fromkeys(map(tuple, self.profiles))) or [()]
        for profiles in attempts:
            order = order.but(profiles=tuple(profile.to_dict() for profile in profiles))
            try:
                if recipe.reads_batches:
                    run_trial(Trial(backend=self.backend.name, order=order))
                else:
                    self.backend.build(order)
                break
            except ServeTuneError:
                if profiles is attempts[-1]:
                    raise
        self.orders[recipe.label] = order
        return order

    def make(self, recipe: Recipe, label: str, padding: Padding | None) -> tuple[Route, Path]:
        return self.route(recipe), self.build(recipe).engine.parent

    def load(self, route: Route, folder: Path) -> Unguarded:
        return Unguarded(route, folder / self.name, self.source.device, self.source.threads)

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

    def __init__(self, gate: Gate, maker: FileMaker, stage: Callable[[str], object]) -> None:
        super().__init__(gate, Settings(close_calls=0), maker.source.threads, stage)
        self._maker = maker

    def _load(self, route: Route, folder: Path) -> Unguarded:
        return self._maker.load(route, folder)

    def _keep(self, route: Route, folder: Path) -> None:
        kept = shutil.copytree(folder, folder.with_suffix(".kept"))
        orders = self._maker.orders
        orders[route.label] = orders[route.label].but(engine=kept / self._maker.name)

    def _tell(self, report: CandidateReport) -> None:
        self.stage(f"{report.label}: {report.verdict}, {report.reason}")
