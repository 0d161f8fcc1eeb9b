"""One backend's candidates for a worker: with guards, profiles, a cut or fixed shapes."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import tempfile
from collections import Counter
from concurrent.futures import Future, wait
from pathlib import Path

from servetune.backends.interface import Backend, Order, Recipe
from servetune.backends.runner import Declined
from servetune.errors import ServeTuneError
from servetune.model.structure import to_numpy
from servetune.store.manifests import Artifact, Route
from servetune.store.target import describe_artifact
from servetune.traffic.fitting import clip, fit_boxes
from servetune.traffic.layout import Box, Sizes
from servetune.traffic.padding import Padding
from servetune.tuning.job.journal import Journal
from servetune.tuning.original.recording import Recording
from servetune.tuning.pipeline import Maker
from servetune.tuning.served.coverage import with_coverage
from servetune.tuning.served.publishing import load
from servetune.tuning.served.source import ModuleSource
from servetune.tuning.shapes.buckets import MOST_PLANS, Buckets
from servetune.tuning.shapes.padding_proofs import find_padding, within_proof
from servetune.tuning.shapes.proved import ProvedShapes
from servetune.tuning.shapes.run_cost import run_cost
from servetune.tuning.trial import Trial, run_trial

_TIMINGS = "timing.cache"

log = logging.getLogger("servetune")


class ServedMaker(Maker):
    """Making one exports the module, as far as the backend needs. Raises Untunable."""

    proved: ProvedShapes

    def __init__(
        self, backend: Backend, source: ModuleSource, samples: Recording, journal: Journal
    ) -> None:
        self.backend, self._source, self._samples, self._journal = backend, source, samples, journal
        settings = self._settings = journal.job.settings
        self._started: dict[str, Future[Order]] = {}
        self.proved = proved = source.proved(backend.needs)
        journal.stage("fitting profiles")
        self._unpadding = source.unpadding if backend.needs == "graph" else None
        self._points = self._sizes_seen()
        self._fixed_only = backend.refuses_ranges()
        most = 1 if self._fixed_only or backend.replays else settings.max_profiles
        boxes = fit_boxes(self._points, proved.export.envelope.boxes[-1], most)
        self._envelope = proved.export.envelope.but(boxes=tuple(map(self._valid, boxes)))
        self._buckets = self._plan_buckets() if backend.needs_profiles or backend.replays else None

    def _sizes_seen(self) -> dict[Sizes, float]:
        """By the engine: with a cut, only the samples can tell."""
        mix, admits = self._samples.mix(), self.proved.export.envelope.admits
        if self._unpadding:
            shortened = (self._source.shortened(call.inputs) for call in self._samples.calls)
            mix = dict(Counter(tuple(tuple(t.shape) for t in inputs) for inputs in shortened))
        return self.proved.layout.points({s: share for s, share in mix.items() if admits(s)})

    def _valid(self, box: Box) -> Box:
        """A build tries each corner of a profile, so each must meet the export's conditions."""
        inside = [sizes for sizes in self._points if clip(sizes, box) == sizes]
        opt = box.opt
        if inside and not self.proved.export.envelope.meets_conditions(opt):
            opt = max(inside, key=self._points.__getitem__)
        return Box(self.proved.nearest(box.min, opt), opt, self.proved.nearest(box.max, opt))

    def _plan_buckets(self) -> Buckets:
        """Also choose the first fixed shapes where there must be some, or find that none pay."""
        export, settings = self.proved.export, self._settings
        padding = find_padding(self._samples, export)
        buckets = Buckets(padding, self._points, self._envelope, self._samples, self.proved)
        if why := self._fixed_only:
            share = buckets.best_share()
            if (1 - share) * settings.min_speedup > 1:
                self.obstacle = (
                    f"{why.what}, and the best {MOST_PLANS} hold {share:.0%} of the calls; "
                    f"{why.remedy}, or bring inputs to a few sizes"
                )
            elif (
                not self.backend.replays
            ):  # At the most, a plan holds all the weights, at half their size.
                self.padding = buckets.first(2 * settings.engine_memory // export.artifact.size)
        if self.backend.replays and not self.obstacle:
            self.padding = buckets.for_graphs(settings.engine_memory, widest=bool(why))
            if why and not self.padding:
                self.obstacle = f"{why.what}, and those that fit engine_memory hold few calls"
        return buckets

    def start(self, recipe: Recipe, among: int) -> None:
        pool = self._source.trials if self.backend.builds_apart() else None
        if pool and recipe.label not in self._started:
            route = self._route(recipe, recipe.label, self.padding)
            context = contextvars.copy_context()  # which keeps the samples out of its errors
            build = pool.submit(context.run, self._build, recipe, route, among)
            self._started[recipe.label] = build

    def finish(self) -> None:
        wait([build for build in self._started.values() if not build.cancel()])

    def make(self, recipe: Recipe, label: str, padding: Padding | None) -> tuple[Route, Path]:
        samples, store, started = self._samples, self._journal.store, self._started.pop(label, None)
        route = self._route(recipe, label, padding)
        order = started.result() if started else self._build(recipe, route)
        folder = order.engine.parent
        if order.timings and order.timings.exists():
            store.documents.writable().upload(f"{store.prefix}/{_TIMINGS}", order.timings)
        route = self._unpadded(route.but(artifact=describe_artifact(folder)), folder)
        route = within_proof(route, samples)
        if self.backend.packs(order.engine):
            route = route.but(label=f"{label}+packed", trailing_padding=True)
        return with_coverage(route, samples, self.proved.export), folder

    def _route(self, recipe: Recipe, label: str, padding: Padding | None) -> Route:
        """It may call the original, which no other thread may do."""
        samples, envelope = self._samples, self._envelope
        if padding:
            exact = [Box(sizes, sizes, sizes) for sizes in padding.buckets]
            envelope = envelope.but(boxes=(*exact, envelope.boxes[-1]))
        return Route(
            signature=samples.signature,
            label=label,
            backend=self.backend.name,
            release=self.backend.release(),
            precision=recipe.precision,
            artifact=Artifact(id="", files={}, size=0),
            envelope=envelope,
            outputs=samples.outputs,
            padding=padding,
            row_by_row=recipe.shares_scales and samples.runs_row_by_row,
        )

    def _build(self, recipe: Recipe, route: Route, among: int = 1) -> Order:
        samples, store = self._samples, self._journal.store
        profiles = route.envelope.profiles[: -1 if route.padding and self._fixed_only else None]
        folder = Path(tempfile.mkdtemp(dir=self._source.work))
        blobs, timings = store.documents.writable(), self._source.work / _TIMINGS
        if not timings.exists() and (stored := blobs.get(f"{store.prefix}/{_TIMINGS}")):
            timings.write_bytes(stored)
        order = self._source.order(
            self.backend,
            recipe,
            folder / self.backend.engine_file,
            profiles=tuple(profile.to_dict() for profile in profiles),
            one_scale=route.row_by_row,
            memory=self._settings.engine_memory,
            timings=timings,
        )
        dtypes = tuple(to_numpy(tensor).dtype.name for tensor in samples.calls[0].inputs)
        order = order.but(threads=max(1, order.threads // among))
        if self.backend.needs == "module":  # which only this process has
            self.backend.build(order)
            with contextlib.closing(load(route, folder, samples, self._journal)) as loaded:
                loaded.runner.save_cache(folder)
        else:
            run_trial(Trial(backend=route.backend, order=order, route=route, dtypes=dtypes))
        return order

    def _unpadded(self, route: Route, folder: Path) -> Route:
        if not self._unpadding:
            return route
        cut, cost = route.but(cut=self._unpadding.cut), 0
        if self._unpadding.splits and not route.row_by_row:
            with contextlib.closing(load(cut, folder, self._samples, self._journal)) as loaded:
                cost = run_cost(loaded, self._samples)
        if cost:
            return cut.but(label=f"{route.label}+split", run_cost=cost)
        return cut.but(label=f"{route.label}+cut") if self._unpadding.whole else route

    def better_shapes(self, route: Route, folder: Path, gain: float) -> Padding | None:
        """By the time and the memory that the candidate takes."""
        if self._buckets is None or self.backend.replays:
            return None
        memory = self._settings.engine_memory
        shared = self.backend.shared_bytes(folder / self.backend.engine_file)
        plans = len(route.padding.buckets if route.padding else route.envelope.boxes)
        each = (route.artifact.size - shared) // plans
        self._journal.stage("choosing fixed shapes")
        try:
            with contextlib.closing(load(route, folder, self._samples, self._journal)) as loaded:
                room = max(memory - shared, memory // 2)
                return self._buckets.by_cost(loaded, room, each, gain)
        except (Declined, RuntimeError, ServeTuneError):
            log.exception("No fixed shapes could be chosen.")
            return None
