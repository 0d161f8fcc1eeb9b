"""Turns recipes into loaded candidates for one signature."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import safetensors.numpy
import torch
from torch import Tensor

from servetune import backends
from servetune.backends import ONNXRUNTIME, TENSORRT
from servetune.backends.onnx import graph
from servetune.backends.onnx.graph import Feed
from servetune.backends.onnx.joining import join_products
from servetune.backends.onnx.quantizing import saturates
from servetune.backends.onnx.simplify import simplify
from servetune.backends.tensorrt.library import is_rtx
from servetune.data import Data, digest
from servetune.errors import ServeTuneError
from servetune.model.cutter import Cutter
from servetune.model.structure import to_numpy
from servetune.policy import Job
from servetune.store.manifests import Artifact, Route
from servetune.store.target import TargetStore, describe_artifact
from servetune.traffic.fitting import fit_boxes
from servetune.traffic.layout import BATCH, Box, Sizes
from servetune.traffic.padding import Padding
from servetune.tuning.calibration.balance import balance
from servetune.tuning.calibration.scales import collect_ranges
from servetune.tuning.calibration.sensitivity import rank_nodes
from servetune.tuning.calibration.smooth import smooth
from servetune.tuning.original.samples import Samples
from servetune.tuning.recipes import Recipe, recipes, with_float_layers
from servetune.tuning.shapes.padding_proofs import find_cut, find_padding
from servetune.tuning.shapes.resize import tiled
from servetune.tuning.shapes.shape_range import ShapeRange
from servetune.tuning.trial import Trial, run_trial

_TIMING_CACHE = "timing.cache"
_UNBUILT = Artifact(id="", files={}, size=0)


class Scales(Data):
    """Calibrated ranges, reused while graph, rows and method stay the same."""

    key: str
    ranges: dict[str, tuple[float, float]]


class Candidates:
    def __init__(
        self, samples: Samples, shape_range: ShapeRange, job: Job, store: TargetStore, work: Path
    ):
        self._samples, self.shape_range, self._job, self._store, self._work = (
            samples,
            shape_range,
            job,
            store,
            work,
        )
        self._device = samples.original.device
        self.backend = TENSORRT if self._device.type == "cuda" else ONNXRUNTIME
        export, settings = shape_range.export, job.settings
        # On a GPU, finding the length would cost a second synchronization.
        on_cpu = self.backend == ONNXRUNTIME
        self.cut = find_cut(samples, export, settings.padding_unused) if on_cpu else None
        self.padding = None if on_cpu else find_padding(samples, export)
        self._cutter = self.cut and Cutter(self.cut, shape_range.layout)
        self.points = self._points()
        wide = export.envelope.boxes[-1]
        self.fixed_only = not on_cpu and is_rtx()
        """In a profile that is a range, TensorRT-RTX 1.4 compiles for each new size while the
        call waits, and is wrong at a few sizes. So each size that it serves is built and gated."""
        boxes = fit_boxes(self.points, wide, 1 if self.fixed_only else settings.max_profiles)
        self.envelope = export.envelope.but(boxes=tuple(map(self._valid, boxes)))
        self._feeds = self._calibration_feeds()
        self._scales: dict[str, Scales] = {}
        self._ranked: dict[str | None, list[str]] = {}
        self._numbers = itertools.count()

    def _shortened(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._cutter.cut(inputs)[0] if self._cutter else inputs

    def _points(self) -> dict[Sizes, float]:
        """The sizes that the engine will see: with a cut, only the samples can tell."""
        samples = self._samples
        mix = samples.mix()
        if self.cut:
            shortened = (self._shortened(call.inputs) for call in samples.calls)
            mix = dict(Counter(tuple(tuple(t.shape) for t in inputs) for inputs in shortened))
        admits = self.shape_range.export.envelope.admits
        return self.shape_range.layout.points({s: share for s, share in mix.items() if admits(s)})

    def _valid(self, box: Box) -> Box:
        """TensorRT tries each corner of a profile, so each must meet the export's conditions."""
        inside = [
            p
            for p in self.points
            if all(a <= s <= b for a, s, b in zip(box.min, p, box.max, strict=True))
        ]
        opt = box.opt
        if inside and not self.shape_range.export.envelope.meets_conditions(opt):
            opt = max(inside, key=self.points.__getitem__)
        return Box(
            self.shape_range.nearest(box.min, opt), opt, self.shape_range.nearest(box.max, opt)
        )

    def _calibration_feeds(self) -> list[Feed]:
        layout, envelope = self.shape_range.layout, self.shape_range.export.envelope
        feeds = []
        for inputs in self._samples.calibration():
            if BATCH not in layout.axes and self._samples.outputs.batched:
                fixed = next(dims[0] for dims in layout.inputs.values() if dims)
                inputs = tiled(
                    inputs, tuple((int(fixed), *t.shape[1:]) if t.ndim else () for t in inputs)
                )
            shortened = self._shortened(inputs)
            if envelope.admits(tuple(tensor.shape for tensor in shortened)):
                arrays = (to_numpy(tensor.contiguous()) for tensor in shortened)
                feeds.append(dict(zip(layout.inputs, arrays, strict=True)))
        return feeds

    def recipes(self) -> list[Recipe]:
        nodes = graph.weighted_nodes(graph.load_model(self.shape_range.graph, weights=False))
        on_gpu = self.backend == TENSORRT
        return recipes(
            self.backend,
            self._job.settings.precisions,
            [node.op_type for node in nodes],
            torch.cuda.get_device_capability(self._device) if on_gpu else (0, 0),
        )

    def fused(self, recipe: Recipe) -> Recipe | None:
        """The recipe with attention fused, where there is any. TensorRT fuses it by itself."""
        nodes = graph.load_model(self.shape_range.graph, weights=False).graph.node
        weights = {node.output[0] for node in nodes if node.op_type == "Softmax"}
        attends = any(node.op_type == "MatMul" and node.input[0] in weights for node in nodes)
        if self.backend == ONNXRUNTIME and attends:
            return recipe._replace(label=f"{recipe.label}+fused", fused=True)
        return None

    def _source(self, recipe: Recipe) -> Path:
        """The float graph that a recipe starts from."""
        if recipe.levelled is None:
            return self._float_graph
        path, threads = self._work / f"{recipe.levelled}.onnx", self._job.build_threads
        if path.exists():
            return path
        if recipe.levelled == "balanced":
            balance(self._float_graph, path, self._feeds, 64 if saturates() else 127, threads)
        else:
            smooth(self._float_graph, path, self._feeds, threads)
        return path

    @functools.cached_property
    def _float_graph(self) -> Path:
        source = self.shape_range.graph
        if self.backend == ONNXRUNTIME and simplify(source, path := self._work / "simple.onnx"):
            source = path
        return path if join_products(source, path := self._work / "joined.onnx") else source

    def ranges(self, recipe: Recipe) -> dict[str, tuple[float, float]]:
        """By default INT8 clips rare values. FP8 and level channels have room for them."""
        method: str = self._job.settings.calibration
        if method == "auto" or recipe.precision == "fp16":
            method = "percentile" if recipe.precision == "int8" and not recipe.levelled else "max"
        kind = f"{method}-{recipe.levelled}" if recipe.levelled else method
        if kind not in self._scales:
            if not self._feeds:
                raise ServeTuneError("no recorded row is set aside for calibration yet")
            data = [zlib.crc32(array.data) for feed in self._feeds for array in feed.values()]
            key = digest(self.shape_range.export.artifact.id, self._float_graph.name, data)
            documents = self._store.documents
            name = f"{self._store.prefix}/scales/{self._samples.signature.id}-{kind}.json"
            scales = documents.read(name, Scales)
            if scales is None or scales.key != key:
                threads = self._job.build_threads
                ranges = collect_ranges(self._source(recipe), self._feeds, method, threads=threads)
                scales = Scales(key=key, ranges=ranges)
                documents.write(name, scales)
            self._scales[kind] = scales
        return self._scales[kind].ranges

    def _calibration_folder(self) -> Path:
        folder = self._work / "calibration"
        folder.mkdir(exist_ok=True)
        for index, feed in enumerate(self._feeds):
            safetensors.numpy.save_file(feed, folder / f"{index:04}.safetensors")
        return folder

    def milder(self, recipe: Recipe, seconds: float) -> list[Recipe]:
        """Versions of a quantized recipe that spare its most sensitive layers."""
        if recipe.levelled not in self._ranked:
            self._ranked[recipe.levelled] = rank_nodes(
                self._source(recipe),
                self._feeds,
                self.ranges(recipe),
                self._samples.outputs.rules,
                symmetric=self.backend == TENSORRT,
                threads=self._job.build_threads,
                seconds=seconds,
                work=self._work,
            )
        return with_float_layers(recipe, self._ranked[recipe.levelled])

    def make(self, recipe: Recipe, label: str, padding: Padding | None) -> tuple[Route, Path]:
        """A route with no cut, and the folder of its engine."""
        envelope = self.envelope
        if padding:
            exact = [Box(sizes, sizes, sizes) for sizes in padding.buckets]
            envelope = envelope.but(boxes=(*exact, envelope.boxes[-1]))
        # One scale for a whole tensor is the quickest, and right for a call of one row.
        apart = recipe.dynamic and not recipe.blocks and self._samples.runs_row_by_row
        route = Route(
            signature=self._samples.signature,
            label=label,
            backend=self.backend,
            release=backends.get(self.backend).release(),
            precision=recipe.precision,
            artifact=_UNBUILT,
            envelope=envelope,
            outputs=self._samples.outputs,
            padding=padding,
            row_by_row=apart,
        )
        folder = self._work / f"candidate{next(self._numbers)}"
        blobs, cache = self._store.documents.writable(), self._work / _TIMING_CACHE
        if not cache.exists() and (timings := blobs.get(f"{self._store.prefix}/{_TIMING_CACHE}")):
            cache.write_bytes(timings)
        ranges = self._ranges_for(recipe)
        run_trial(
            Trial(
                route=route,
                profiles=len(padding.buckets if padding and self.fixed_only else envelope.boxes),
                source=self._source(recipe),
                converted=self._work / f"{recipe.label}.onnx",
                folder=folder,
                ranges=ranges,
                keep_float=recipe.keep_float,
                fused=recipe.fused,
                scales=None
                if apart or not recipe.dynamic
                else "blocks"
                if recipe.blocks
                else "lines",
                calibration=self._calibration_folder() if recipe.by_modelopt else None,
                timing_cache=cache,
                device=str(self._device),
                threads=self._job.build_threads,
                memory=self._job.settings.engine_memory,
                parent=os.getpid(),
            )
        )
        if cache.exists():
            blobs.upload(f"{self._store.prefix}/{_TIMING_CACHE}", cache)
        return route.but(artifact=describe_artifact(folder)), folder

    def _ranges_for(self, recipe: Recipe) -> dict[str, tuple[float, float]] | None:
        """FP16 is made without them if need be: they only show which nodes would overflow."""
        if recipe.precision == "fp16":
            with contextlib.suppress(ServeTuneError):
                return self.ranges(recipe)
        return self.ranges(recipe) if recipe.calibrated else None
