"""A served module as a source. Its export and its ranges are kept for the next build."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from servetune.backends.interface import Backend, Order, Recipe
from servetune.backends.onnx.graph import Feed
from servetune.data import Data, digest
from servetune.errors import ServeTuneError, Untunable
from servetune.machine import free_memory, usable_cores
from servetune.model.callee import distinct_outputs
from servetune.model.cutter import Cutter
from servetune.model.structure import to_numpy
from servetune.store.records import Export
from servetune.traffic.layout import BATCH
from servetune.tuning.calibration import holdout
from servetune.tuning.calibration.scales import collect_ranges, narrowed
from servetune.tuning.job.journal import Journal
from servetune.tuning.original.recording import Recording
from servetune.tuning.shapes.exporters import best_graph
from servetune.tuning.shapes.padding_proofs import Unpadding, find_cut
from servetune.tuning.shapes.proved import NO_FILE, PROGRAM_FILE, ProvedShapes
from servetune.tuning.source import ModelSource, Ranges
from servetune.tuning.turns import TURNS
from servetune.versions import TRY_NEWER_TORCH, traces, zip_equal

_CALIBRATION_ROWS = _SURVEYED = 256
_WORTH_PACKING = 0.8
_FEW_LINES = 64
_TRIAL_BYTES = {"cpu": 2**30, "cuda": 4 * 2**30}  # besides the weights


class Scales(Data):
    """Calibrated ranges, reused while graph, rows and method stay the same."""

    key: str
    ranges: Ranges


class ModuleSource(ModelSource):
    def __init__(self, samples: Recording, journal: Journal, work: Path) -> None:
        super().__init__(samples.original.device, work, journal.job.build_threads)
        self._samples, self._journal, self._settings = samples, journal, journal.job.settings
        self._forms: dict[str, ProvedShapes | Untunable] = {}
        self._scales: dict[str, Scales] = {}
        self.export: Export | None = None
        """Of the graph, once there is one."""

    @functools.cached_property
    def trials(self) -> ThreadPoolExecutor | None:
        """For builds beside each other and the judging, if there are threads and memory."""
        job, threads = self._journal.job, self.threads
        free = job.settings.build_memory or free_memory()
        if self.device.type == "cpu":  # A race must have the cores that a worker has.
            threads = min(threads - 1, usable_cores() - job.threads)
        else:
            free = min(free, torch.cuda.mem_get_info(self.device)[0])
        each = _TRIAL_BYTES[self.device.type] + 8 * job.weight_bytes
        at_once = min(threads, free // 2 // each)
        return ThreadPoolExecutor(at_once) if at_once > 0 and self.threads > 1 else None

    @property
    def has_few_lines(self) -> bool:
        """Each token is a line, and so is each vector of floats."""
        mix, inputs = self._samples.mix(), self._samples.calls[0].inputs
        ends = [-1 if tensor.is_floating_point() else None for tensor in inputs]
        lines = sum(
            share * max(math.prod(shape[:end]) for shape, end in zip_equal(shapes, ends))
            for shapes, share in mix.items()
        )
        return lines <= _FEW_LINES * sum(mix.values())

    @property
    def module(self) -> torch.nn.Module:
        return self._samples.original.module

    @property
    def program(self) -> Path:
        return self.proved("program").file

    @property
    def graph(self) -> Path:
        return self.proved("graph").file

    def proved(self, form: str) -> ProvedShapes:
        """The `graph`, the `program` or the `module`, with the shapes for which it is right."""
        if form not in self._forms:
            try:
                self._forms[form] = self._export(form)
            except Untunable as error:
                self._forms[form] = error
        if isinstance(found := self._forms[form], Untunable):
            raise found
        return found

    def _export(self, form: str) -> ProvedShapes:
        samples, journal = self._samples, self._journal
        if form == "module":
            return ProvedShapes(samples, self.work / form / NO_FILE, self.threads)
        journal.stage(f"exporting {samples.signature}")
        if form == "program":  # It holds a pickle, so it never enters the store.
            return ProvedShapes(samples, self.work / form / PROGRAM_FILE, self.threads)
        earlier = journal.earlier[samples.signature.id].export
        proved = best_graph(samples, self.work, self.threads, journal.store, earlier)
        self.export = proved.export
        fixed = [axis for axis in proved.export.asked.axes if axis not in proved.layout.axes]
        if fixed and traces():
            what = f"The export of {samples.signature} fixes {' and '.join(fixed)}."
            journal.store.note(f"{what} {TRY_NEWER_TORCH}")
        journal.amend(samples.signature.id, lambda attempt: attempt.but(export=proved.export))
        return proved

    @functools.cached_property
    def unpadding(self) -> Unpadding | None:
        """For the graph. On a GPU, finding the length would cost a second synchronization."""
        if self.device.type != "cpu":
            return None
        return find_cut(self._samples, self.proved("graph").export, self._settings.padding_unused)

    def shortened(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.unpadding:
            return inputs
        return Cutter(self.unpadding.cut, self.proved("graph").layout).cut(inputs)[0]

    @functools.cached_property
    def feeds(self) -> list[Feed]:
        return self._rows_for("graph")

    def _feeds_of(self, form: str) -> list[Feed]:
        return self.feeds if form == "graph" else self._rows_for(form)

    def _rows_for(self, form: str) -> list[Feed]:
        envelope, feeds = self.proved(form).export.envelope, []
        for call, rows in holdout.calibration_rows(self._samples, _CALIBRATION_ROWS):
            inputs = holdout.take(call, rows, BATCH not in envelope.layout.axes)
            inputs = self.shortened(inputs) if form == "graph" else inputs
            if envelope.admits(tuple(tensor.shape for tensor in inputs)):
                arrays = (to_numpy(tensor.contiguous()) for tensor in inputs)
                feeds.append(dict(zip_equal(envelope.layout.inputs, arrays)))
        return feeds

    def order(self, backend: Backend, recipe: Recipe, engine: Path, **more: Any) -> Order:
        """Builds side by side take turns here: they share what calibration finds."""
        samples, inputs = self._samples, self._samples.signature.names
        with TURNS.working():
            order = super().order(backend, recipe, engine, **more)
        return order.but(
            inputs=inputs,
            outputs=tuple(distinct_outputs([r.name for r in samples.outputs.rules], inputs)),
            mask=samples.outputs.mask if self._has_much_padding else None,
            padding_unused=self._settings.padding_unused,
        )

    @functools.cached_property
    def _has_much_padding(self) -> bool:
        if (index := self._samples.outputs.mask) is None:
            return False
        masks = [call.inputs[index] for call in self._samples.calls[:_SURVEYED]]
        real = sum(int(mask.count_nonzero()) for mask in masks)
        return real < _WORTH_PACKING * sum(mask.numel() for mask in masks)

    def ranges(self, recipe: Recipe) -> Ranges:
        """By default INT8 clips rare values. FP8 and level channels have room for them."""
        method: str = self._settings.calibration
        if method == "auto" or recipe.precision == "fp16":
            method = "percentile" if recipe.precision == "int8" and not recipe.levelled else "max"
        kind = f"{method}-{recipe.levelled}" if recipe.levelled else method
        if kind not in self._scales:
            if not self.feeds:
                raise ServeTuneError("no recorded row is set aside for calibration yet")
            data = [zlib.crc32(array.data) for feed in self.feeds for array in feed.values()]
            key = digest(self.proved("graph").export.artifact.id, self.tidy_graph.name, data)
            store = self._journal.store
            name = f"{store.prefix}/scales/{self._samples.signature.id}-{kind}.json"
            scales = store.documents.read(name, Scales)
            if scales is None or scales.key != key:
                graph = self.float_graph(recipe)
                if not recipe.levelled and (widest := self._scales.get("max")):
                    ranges = narrowed(graph, self.feeds, widest.ranges, method, self.threads)
                else:
                    ranges = collect_ranges(graph, self.feeds, method, threads=self.threads)
                store.documents.write(name, scales := Scales(key=key, ranges=ranges))
            self._scales[kind] = scales
        return self._scales[kind].ranges
