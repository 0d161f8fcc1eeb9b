"""Candidates that leave the root's code as it is, and put engines in place of its parts."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from torch import nn

from servetune.backends.interface import Backend, Recipe
from servetune.backends.runner import Declined
from servetune.errors import Conflict, ServeTuneError, StoreError, Untunable, one_line
from servetune.model import structure
from servetune.model.route import LoadedRoute
from servetune.settings import GateSettings
from servetune.store.manifests import Part, Route
from servetune.store.target import describe_artifact
from servetune.traffic.envelope import Envelope
from servetune.traffic.fitting import wide_box
from servetune.traffic.layout import find_layout
from servetune.traffic.padding import Padding
from servetune.tuning.job.journal import Journal
from servetune.tuning.judging.gate import QUICK_ROWS, Exam, Gate
from servetune.tuning.judging.race import draw_calls, stopwatch
from servetune.tuning.original.recording import Recording
from servetune.tuning.original.replayed import Replayed, replay_parts, time_shares
from servetune.tuning.pipeline import Maker
from servetune.tuning.served.maker import ServedMaker
from servetune.tuning.served.publishing import load
from servetune.tuning.served.source import ModuleSource
from servetune.tuning.shapes.exporters import best_graph
from servetune.tuning.shapes.proved import ProvedShapes
from servetune.versions import traces, zip_equal

_LEAST_SHARE = 0.03  # of the root's time, for one part together with its repeats
_LEAST_OWN_SHARE = 0.005
_LEAST_TOGETHER = 0.2
_MOST_PARTS = 48
_MOST_REFUSALS = 2  # among repeats: the first block is often unlike the rest

log = logging.getLogger("servetune")


class PartSource(ModuleSource):
    """Its export is not kept, and its padding is not cut: the root may read those positions."""

    unpadding = None

    def __init__(self, samples: Replayed, journal: Journal, root: ModuleSource) -> None:
        super().__init__(samples, journal, Path(tempfile.mkdtemp(dir=root.work)))
        self._root = root

    @functools.cached_property
    def trials(self) -> ThreadPoolExecutor | None:
        return self._root.trials

    def _export(self, form: str) -> ProvedShapes:
        if form != "graph":
            return super()._export(form)
        self._journal.stage(f"exporting {self._samples.signature}")
        return best_graph(self._samples, self.work, self.threads)


class Way(NamedTuple):
    """One way of calling a part."""

    samples: Replayed
    source: PartSource


class _Made(NamedTuple):
    part: Part
    folder: Path
    saved_ms: float


def find_parts(root: ModuleSource, samples: Recording, journal: Journal) -> dict[str, list[Way]]:
    """The outermost descendants that can be exported and take time, the slowest first."""
    if "forward" in vars(samples.original.module):  # it may be bound to the module itself
        return {}
    journal.stage(f"finding the parts of {samples.signature}")
    form = "graph" if root.device.type == "cpu" or traces() else "program"
    shares, refusals = time_shares(samples), Counter[Hashable]()
    kinds = {path: _kind(samples.original.module, path) for path in shares}
    waiting, parts = _worth_tuning(shares, kinds), dict[str, list[Way]]()
    while waiting and len(parts) < _MOST_PARTS:
        outermost = [path for path in waiting if not _is_inside(path, waiting)]
        outermost = outermost[: _MOST_PARTS - len(parts)]
        for path, replayed in replay_parts(samples, outermost, journal.job).items():
            if refusals[kinds[path]] >= _MOST_REFUSALS:
                continue
            ways = [Way(one, PartSource(one, journal, root)) for one in replayed]
            try:
                for way in ways:
                    way.source.proved(form)
                parts[path] = ways
            except Untunable as error:
                log.info("%s is no part: %s", path, error)
                refusals[kinds[path]] += 1
        waiting = [p for p in waiting if p not in outermost and not _is_inside(p, list(parts))]
    if sum(map(shares.__getitem__, parts)) < _LEAST_TOGETHER:
        return {}
    return dict(sorted(parts.items(), key=lambda item: -shares[item[0]]))


def _kind(root: nn.Module, path: str) -> Hashable:
    """The same for repeats of a block, whose paths differ only in their numbers."""
    module = root.get_submodule(path)
    return re.sub(r"\d+", "", path), type(module), *(p.shape for p in module.parameters())


def _worth_tuning(shares: Mapping[str, float], kinds: Mapping[str, Hashable]) -> list[str]:
    """The slowest first."""
    together = defaultdict[Hashable, float](float)
    for path, share in shares.items():
        together[kinds[path]] += share
    large = (path for path in shares if together[kinds[path]] >= _LEAST_SHARE)
    return sorted((p for p in large if shares[p] >= _LEAST_OWN_SHARE), key=lambda p: -shares[p])


def _is_inside(path: str, others: Sequence[str]) -> bool:
    return any(path.startswith(f"{other}.") for other in others)


class PartsMaker(Maker):
    """A recipe suits the slowest part. Each other part gets its own first one of that precision."""

    def __init__(
        self,
        backend: Backend,
        parts: dict[str, list[Way]],
        samples: Recording,
        journal: Journal,
        work: Path,
    ) -> None:
        self.backend, self._samples, self._journal, self._work = backend, samples, journal, work
        self._parts: dict[str, list[Way]] = {}
        self._makers: dict[Way, ServedMaker] = {}
        obstacles = []
        for path, ways in parts.items():
            try:
                makers = {w: ServedMaker(backend, w.source, w.samples, journal) for w in ways}
                obstacle = next(filter(None, (maker.obstacle for maker in makers.values())), None)
            except Untunable as error:
                obstacle = str(error)
            if obstacle:
                log.info("%s is no part for %s: %s", path, backend.name, obstacle)
                obstacles.append(f"in {path}, {obstacle}")
            else:
                self._parts[path] = ways
                self._makers |= makers
        self.obstacle = None if self._parts else obstacles[0]

    def start(self, recipe: Recipe, among: int) -> None:
        for way, maker in self._makers.items():
            if suited := self._suited(way, recipe):
                maker.start(suited, among * len(self._makers))

    def finish(self) -> None:
        for maker in self._makers.values():
            maker.finish()

    def make(self, recipe: Recipe, label: str, padding: Padding | None) -> tuple[Route, Path]:
        """A part whose engine fails gets FP32. One that alone gains nothing gets no engine."""
        made: dict[str, list[_Made]] = {}
        faults, exact = [], [own for own in self.backend.recipes if own.precision == "fp32"]
        with tempfile.TemporaryDirectory(dir=self._work) as scratch:
            for path, ways in self._parts.items():
                for own in dict.fromkeys([recipe, *exact]):
                    try:
                        made[path] = [self._make(path, way, own, Path(scratch)) for way in ways]
                        break
                    except (Conflict, StoreError):
                        raise
                    except (ServeTuneError, RuntimeError) as error:
                        log.info("%s gets no %s: %s", path, own.label, one_line(error))
                        faults.append(error)
            if all(ways[0].part.route.precision != recipe.precision for ways in made.values()):
                raise faults[0]
            faster = [ways for ways in made.values() if sum(one.saved_ms for one in ways) > 0]
            weighs = self._journal.job.settings.min_speedup > 0
            chosen = [one for ways in (faster if weighs else []) or made.values() for one in ways]
            folder = Path(tempfile.mkdtemp(dir=self._work))
            for number, one in enumerate(chosen):
                for file in one.folder.iterdir():
                    file.rename(folder / f"{number}.{file.name}")
        parts = [one.part for one in chosen]
        return self._route(f"{label}+parts", recipe.precision, parts, folder), folder

    def _suited(self, way: Way, recipe: Recipe) -> Recipe | None:
        wanted = self._journal.job.settings.precisions or ()
        own = [r for r in self.backend.candidates(way.source, wanted) if not r.impossible]
        own += [variant for r in own for variant in self.backend.variants(r, way.source)]
        alike = (r for r in own if r.precision == recipe.precision)
        return min(alike, key=lambda r: r.label != recipe.label, default=None)

    def _make(self, path: str, way: Way, recipe: Recipe, scratch: Path) -> _Made:
        if (suited := self._suited(way, recipe)) is None:
            raise ServeTuneError(f"no {recipe.precision} suits {way.samples.signature}")
        maker, result = self._makers[way], way.samples.original.result
        assert result is not None
        route, folder = maker.make(suited, suited.label, maker.padding)
        folder = folder.rename(scratch / folder.name)
        with contextlib.closing(load(route, folder, way.samples, self._journal)) as loaded:
            route = _guarded(loaded, way.samples, maker)
            part = Part(path=path, route=route, result=structure.describe(result))
            return _Made(part, folder, _saved_ms(loaded, way.samples))

    def _route(self, label: str, precision: str, parts: list[Part], folder: Path) -> Route:
        samples, mix = self._samples, self._samples.mix()
        mask = [] if samples.outputs.mask is None else [(samples.outputs.mask, 1)]
        names = samples.signature.names
        layout = find_layout(names, mix, batch=samples.outputs.batched, also=mask)
        unlimited = ((-sys.float_info.max, sys.float_info.max),) * len(names)  # the parts guard
        return Route(
            signature=samples.signature,
            label=label,
            backend=self.backend.name,
            release=self.backend.release(),
            precision=precision,
            artifact=describe_artifact(folder),
            envelope=Envelope(
                layout=layout, boxes=(wide_box(layout, layout.points(mix)),), limits=unlimited
            ),
            outputs=samples.outputs,
            parts=tuple(parts),
        )


def _saved_ms(loaded: LoadedRoute, samples: Replayed) -> float:
    """Roughly. The race is run at the root."""
    saved, runs = 0.0, (samples.original.as_served, loaded)
    for inputs in draw_calls(samples, 4):
        with contextlib.suppress(Declined):
            laps = [[stopwatch(run, inputs) for run in runs] for _ in range(3)]
            before, after = map(min, zip_equal(*laps))
            saved += before - after
    return saved


def _guarded(loaded: LoadedRoute, samples: Replayed, maker: ServedMaker) -> Route:
    """With the saturation that is usual in it. Its accuracy is judged at the root."""
    gate, exam = Gate(samples, GateSettings()), Exam()
    gate.examine(loaded, exam, QUICK_ROWS)
    if fault := exam.evidence.fault or gate.check_corners(loaded, maker.proved, exam):
        raise ServeTuneError(f"in {samples.signature}, {fault}")
    if loaded.measures_saturation and not exam.saturation:
        raise ServeTuneError(f"no held-out call of {samples.signature} shows its saturation")
    return loaded.route.but(saturation=tuple(exam.saturation))
