"""Exporting, and finding by trial over which shapes the export agrees with the original."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx
from torch import Tensor

from servetune.accuracy.compare import distances
from servetune.backends.guarded import Guarded
from servetune.backends.onnx import exported
from servetune.backends.onnx.session import Session
from servetune.backends.runner import Runner
from servetune.errors import Damaged, Untunable, one_line
from servetune.model.answers import rows_first
from servetune.model.memory import TooLittleMemory, is_out_of_memory
from servetune.model.structure import to_numpy
from servetune.store.records import Export
from servetune.store.target import TargetStore, describe_artifact
from servetune.traffic.envelope import Envelope
from servetune.traffic.fitting import clip, wide_box
from servetune.traffic.layout import BATCH, ROWS, Box, Dims, Layout, Shapes, Sizes, find_layout
from servetune.tuning.original.export import (
    NAME_A_SMALLER_PART,
    UNBOUNDED,
    Exported,
    Specialized,
    export,
)
from servetune.tuning.original.module import USE_FLOAT32
from servetune.tuning.original.recording import Recording
from servetune.tuning.original.tables import table_sizes
from servetune.tuning.shapes.positions import Positions, find_positions
from servetune.tuning.shapes.resize import resized
from servetune.versions import zip_equal

GRAPH_FILE = "model.onnx"
PROGRAM_FILE = "model.pt2"
NO_FILE = "module"

_FLOAT_TOLERANCE = 0.05  # standard deviations; TF32 and autocast in the original stay well below
_BISECTIONS = 10
_NUDGES = 256

log = logging.getLogger("servetune")


class ProvedShapes:
    """The export of one signature, made or reused, and the widest box that it is right for."""

    def __init__(
        self,
        samples: Recording,
        file: Path,
        threads: int,
        store: TargetStore | None = None,
        earlier: Export | None = None,
        trace: bool = False,
    ) -> None:
        """The name of `file` says which form to make, if any. A graph is kept in the `store`."""
        self.file, self._is_graph = file, file.name == GRAPH_FILE
        self._samples, self._threads, self._trace = samples, threads, trace
        self._positions: dict[tuple[Dims, ...], list[Positions]] = {}
        self._only_recorded = False
        """Whether some sizes could be tried only with a recorded call."""
        self._runner: Runner | None = None
        self._guards: tuple[tuple[float, float], ...] = ()
        self._mix, mask = samples.mix(), samples.outputs.mask
        also = [] if mask is None else [(mask, 1)]
        names, batched = samples.signature.names, samples.outputs.batched
        asked = find_layout(names, self._mix, batch=batched, also=also)
        if not batched and BATCH in asked.axes and samples.original.device.type == "cpu":
            asked = asked.with_rows()  # what varies in front may be time, as in torch's own layers
        same = earlier and earlier.exact and earlier.asked == asked
        if store and earlier and same and self._reuse(earlier, store):
            artifact = earlier.artifact
        else:
            self._export(asked, file)
            artifact = (store.put_artifact if store else describe_artifact)(file.parent)
        self._guards = self._limits()
        self._wide = self._widen()
        self.export = Export(
            artifact=artifact,
            asked=asked,
            envelope=self._envelope(self._wide).but(limits=self._guards),
            bounds=self._exported.bounds,
            outputs=self._output_dims(),
            exact=True,
        )
        self._runner = None

    @property
    def share(self) -> float:
        """Of the calls, those whose shapes it takes."""
        taken = filter(self.export.envelope.admits, self._mix)
        return sum(self._mix[shapes] for shapes in taken) / sum(self._mix.values())

    def _reuse(self, earlier: Export, store: TargetStore) -> bool:
        self.layout = earlier.envelope.layout
        self._exported = Exported(earlier.bounds, earlier.envelope.conditions)
        inside = sum(share for shapes, share in self._mix.items() if self._allowed(shapes))
        if inside < 0.5 * sum(self._mix.values()):
            return False  # the traffic has crossed over to another branch
        try:
            self.file = store.fetch(earlier.artifact) / GRAPH_FILE
        except Damaged:
            return False
        return self._start()

    def _allowed(self, shapes: Shapes) -> bool:
        sizes = self.layout.sizes(shapes)
        if sizes is None:
            return False
        bounds = [self._exported.bounds[axis] for axis in self.layout.axes]
        box = Box(tuple(b[0] for b in bounds), sizes, tuple(b[1] for b in bounds))
        return self._envelope(box).admits(shapes)

    def _envelope(self, box: Box) -> Envelope:
        return Envelope(layout=self.layout, boxes=(box,), conditions=self._exported.conditions)

    def _export(self, layout: Layout, file: Path) -> None:
        """Axes that the module will not let vary are fixed at their usual size, one try each."""
        self.file, folder = file, file.parent
        while True:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            self.layout = layout
            points = layout.points(self._mix)
            usual = self._usual(points)
            ones = {axis for axis, size in zip_equal(layout.axes, usual) if size == 1}
            example, answer = self._trial(tuple(max(2, size) for size in usual), needed=True)
            try:
                if answer is None:
                    raise Specialized(ones)
                if file.name == NO_FILE:
                    self._exported = Exported(dict.fromkeys(layout.axes, (1, UNBOUNDED)), ())
                else:
                    original = self._samples.original
                    self._exported = export(original, layout, example, file, self._trace)
                if self._is_graph:
                    exported.prepare(file, _value_infos(layout, example))
                if self._start():
                    return
                raise Specialized(ones)
            except Specialized as specialized:
                if not specialized.axes:
                    what = "The exported graph does not give the original's answers."
                    raise Untunable(what, NAME_A_SMALLER_PART, "export") from None
                sizes = dict(zip_equal(layout.axes, usual))
                fixed = {ROWS} & specialized.axes or specialized.axes  # that one is only a guess
                layout = layout.fixed({axis: sizes[axis] for axis in fixed})
                log.info("Axes %s cannot vary.", ", ".join(fixed))
            except Untunable:
                if ROWS not in layout.axes:
                    raise
                layout = layout.fixed({ROWS: 1})

    def _usual(self, points: dict[Sizes, float]) -> Sizes:
        """The recorded sizes that are nearest to the median."""
        median = wide_box(self.layout, points).opt
        return min(points, key=lambda p: sum(abs(a - b) / b for a, b in zip_equal(p, median)))

    def _start(self) -> bool:
        """Load the graph, and check it at the usual sizes."""
        self._points = self.layout.points({s: n for s, n in self._mix.items() if self._allowed(s)})
        if not self._points:
            return False
        self._typical = self._usual(self._points)
        try:
            self._runner = Guarded(Session(self.file, self._threads)) if self._is_graph else None
        except Exception as error:
            _raise_if_short(error, True)
            if self._samples.original.device.type == "cpu":
                what, remedy = "ONNX Runtime cannot run the export", NAME_A_SMALLER_PART
                if dtype := self._samples.original.unusual_dtype():
                    what, remedy = f"{what}, which computes in {dtype}", USE_FLOAT32
                raise Untunable(f"{what} ({one_line(error)}).", remedy, "export") from error
            self._runner = None  # half-precision kernels that only a GPU has; the gate decides
        return self._works(self._typical, needed=True)

    def example(self, sizes: Sizes, turn: int = 0) -> list[Tensor]:
        calls = self._samples.calls
        sources = [call.inputs for call in calls[turn * 8 :][:8] or calls]
        inputs = resized(sources, self.layout, sizes, self._samples.outputs.mask, self._guards)
        if (key := tuple(self.layout.inputs.values())) not in self._positions:
            self._positions[key] = find_positions([call.inputs for call in calls], self.layout)
        for positions in self._positions[key]:
            inputs[positions.input] = positions.fitted(inputs[positions.input], sizes)
        return inputs

    def _trial(
        self, sizes: Sizes, needed: bool = False
    ) -> tuple[Sequence[Tensor], list[Tensor] | None]:
        """A call and its answer. If the original rejects a made one, a recorded one stands in."""
        inputs, shapes = self.example(sizes), self.layout.shapes(sizes)
        if (answer := self.answer(inputs, needed)) is None:
            for call in [call for call in self._samples.calls if call.shapes == shapes][:1]:
                return call.inputs, self.answer(call.inputs, needed)
        return inputs, answer

    def answer(self, inputs: Sequence[Tensor], needed: bool = False) -> list[Tensor] | None:
        """The outputs of the original, or None if it rejects the call or has no room for it.

        Without a `needed` answer the module counts as untunable, so a lack of memory is raised.
        """
        try:
            return self._samples.original(inputs)
        except Exception as error:  # noqa: BLE001 - a module may reject a shape in any way
            _raise_if_short(error, needed)
            return None

    def _works(self, sizes: Sizes, needed: bool = False) -> bool:
        (inputs, expected), outputs = self._trial(sizes, needed), self._samples.outputs
        if expected is None or self._runner is None:
            return expected is not None
        try:
            found = rows_first(self._runner.run(inputs), outputs.batched)
        except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors have no common base
            _raise_if_short(error, needed)
            log.info("The export fails at sizes %s: %s", sizes, one_line(error))
            return False
        original = self._samples.answer(inputs, expected)
        limit = _FLOAT_TOLERANCE * (4 if self._samples.is_rough else 1)
        return max(distances(outputs.rules, original, found)) <= limit

    def _widen(self) -> Box:
        wanted = wide_box(self.layout, self._points)
        low, high = list[int](), list[int]()
        for index, axis in enumerate(self.layout.axes):
            least, most = self._exported.bounds[axis]
            ends = max(least, wanted.min[index]), min(most, wanted.max[index])
            for found, end in zip_equal((low, high), ends):
                found.append(self._recorded_beyond(index, self._furthest(index, end), end))
        return Box(tuple(low), self._typical, tuple(high))

    def _furthest(self, index: int, wanted: int) -> int:
        """The size of one axis that is nearest to `wanted` and works."""
        typical, start = self._typical, list(self._typical)
        if BATCH in self.layout.axes:
            batch = self.layout.axes.index(BATCH)
            start[batch] = min(sizes[batch] for sizes in self._points)

        def at(size: int) -> Sizes:
            return (*start[:index], size, *start[index + 1 :])

        good, bad, size = typical[index], None, wanted
        for _ in range(_BISECTIONS):
            size = self.nearest(at(size), at(good))[index]
            if size != good and not self._works(at(size)):
                bad = size
            elif size == good or bad is None:
                return size
            else:
                good = size
            size = (good + bad) // 2 if bad > good else (good + bad + 1) // 2
        return good

    def _recorded_beyond(self, index: int, reached: int, wanted: int) -> int:
        """Where no valid call can be made, the furthest recorded one says how far an axis goes."""
        calls = (call for call in self._samples.calls if self._allowed(call.shapes))
        low, high = sorted((reached, wanted))
        seen = self.layout.points({call.shapes: 1 for call in calls})
        beyond = [
            sizes for sizes in seen if low <= sizes[index] <= high and sizes[index] != reached
        ]
        if not beyond:
            return reached
        sizes = min(beyond, key=lambda sizes: abs(sizes[index] - wanted))
        if self.answer(self.example(sizes)) is not None or not self._works(sizes):
            return reached
        self._only_recorded = True
        return sizes[index]

    def _limits(self) -> tuple[tuple[float, float], ...]:
        """Indices may be anywhere in their table, and floats a little outside what was seen."""
        samples = self._samples
        if self._is_graph:
            tables = exported.table_sizes(self.file)
        else:
            answered = next(call for call in samples.calls if samples.reference(call))
            tables = table_sizes(samples.original, answered.inputs)
        limits, masks = [], samples.screen.masks
        for index, (low, high) in enumerate(samples.value_ranges()):
            name = samples.signature.names[index]
            if index == samples.outputs.mask:
                low, high = 0, 1
            elif name in tables:
                low, high = 0, tables[name] - 1
            elif samples.calls[0].inputs[index].is_floating_point() and index not in masks:
                low, high = low - (high - low) / 4, high + (high - low) / 4
            limits.append((float(low), float(high)))  # as when read back: a route's id hashes them
        return tuple(limits)

    def _output_dims(self) -> tuple[Dims, ...]:
        """Each output's shape in terms of the axes, with `?` for a size that is neither."""
        axes = self.layout.axes
        trials = []
        for sizes in (self._typical, *(self._changed(index) for index in range(len(axes)))):
            if outputs := self._trial(sizes, needed=True)[1]:
                trials.append((sizes, [tensor.shape for tensor in outputs]))
        if len(trials) <= len(axes) and self._only_recorded:  # too few to tell by
            return tuple(("?",) * len(shape) for shape in trials[0][1])
        histories = {tuple(sizes[i] for sizes, _ in trials): axis for i, axis in enumerate(axes)}

        def dim(output: int, index: int) -> int | str:
            sizes = tuple(shapes[output][index] for _, shapes in trials)
            return histories.get(sizes, sizes[0] if len(set(sizes)) == 1 else "?")

        return tuple(
            tuple(dim(output, index) for index in range(len(shape)))
            for output, shape in enumerate(trials[0][1])
        )

    def _changed(self, index: int) -> Sizes:
        size, wide = self._typical[index], self._wide
        other = max(wide.min[index], size // 2) if size > wide.min[index] else size + 1
        sizes = (*self._typical[:index], other, *self._typical[index + 1 :])
        return self.nearest(clip(sizes, wide))

    def nearest(self, sizes: Sizes, towards: Sizes | None = None) -> Sizes:
        """Sizes that meet the export's conditions, on the way from `sizes` to the usual ones."""
        goal = towards or self._typical
        for _ in range(_NUDGES):
            if self._allowed(self.layout.shapes(sizes)):
                return sizes
            sizes = tuple(s + (g > s) - (g < s) for s, g in zip_equal(sizes, goal))
        return goal


def _raise_if_short(error: Exception, needed: bool) -> None:
    if needed and is_out_of_memory(error):
        raise TooLittleMemory("memory ran out in a trial of the usual shapes.") from error


def _value_infos(layout: Layout, example: Sequence[Tensor]) -> list[onnx.ValueInfoProto]:
    return [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(to_numpy(tensor).dtype), dims
        )
        for (name, dims), tensor in zip_equal(layout.inputs.items(), example)
    ]
