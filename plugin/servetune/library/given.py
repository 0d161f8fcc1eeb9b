"""The user's ONNX model and batches, in the forms that the pipeline takes."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from servetune.backends.guarded import Guarded
from servetune.backends.onnx import graph
from servetune.backends.onnx.session import Session
from servetune.backends.runner import Declined
from servetune.backends.wrapping import open_runner
from servetune.errors import ServeTuneError, one_line
from servetune.model.route import LoadedRoute
from servetune.settings import GateSettings
from servetune.store.manifests import Route
from servetune.traffic.reservoir import Entry
from servetune.traffic.rows import is_batched
from servetune.traffic.signature import Signature
from servetune.tuning.calibration import holdout
from servetune.tuning.calibration.sets import CalibrationSet
from servetune.tuning.original.samples import Call, Samples
from servetune.versions import zip_equal

_KEPT_ANSWERS = 2**28
_CLASSIFIER = re.compile(r"(^|\.)(classifier|fc|heads?|logits|score)(\.\w+)?\.(weight|bias)$")


class FloatModel:
    """The original, run on the CPU. See `Reference`."""

    def __init__(self, model: Path, device: torch.device, threads: int) -> None:
        with _running(f"{model} cannot be loaded by ONNX Runtime on the CPU, as the gate needs"):
            self.runner = Guarded(Session(model, threads))
        self._model, self.device = model, device
        names = tuple(self.runner.input_names)
        self.signature = Signature(module=model.stem, arguments=None, names=names)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with _running(f"A batch of {_shapes(inputs)} does not run in the float model"):
            return list(self.runner.run([tensor.cpu() for tensor in inputs]))

    as_served = __call__

    def class_counts(self) -> set[int]:
        """The widths of the layers that are named like classifiers. Exporters keep those names."""
        weights = graph.load_model(self._model, weights=False).graph.initializer
        return {one.dims[0] for one in weights if one.dims and _CLASSIFIER.search(one.name)}


class Unguarded(LoadedRoute):
    """An engine as the user's own program will run it."""

    def __init__(self, route: Route, engine: Path, device: torch.device, threads: int) -> None:
        self.route, self.meter = route, None
        self.runner = open_runner(route.backend, engine, device=device, threads=threads)

    def take(self, route: Route) -> None:
        self.route = route

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        runner, named = self.runner, dict(zip_equal(self.route.signature.names, inputs))
        with _running(f"A batch of {_shapes(inputs)} does not run in the engine"):
            outputs = runner.run([named[name] for name in runner.input_names])
        found = dict(zip_equal(runner.output_names, outputs))
        return [found[rule.name].cpu() for rule in self.route.outputs.rules]


class Batches(Samples):
    """Each is read when it is needed, so they may be larger than the memory."""

    def __init__(self, model: FloatModel, batches: CalibrationSet, gate: GateSettings) -> None:
        self._read = functools.lru_cache(1)(lambda index: self._tensors(batches[index]))
        super().__init__(model, [], _KEPT_ANSWERS)
        for index in range(len(batches)):
            inputs = _Unread(functools.partial(self._read, index))
            rows = next((len(tensor) for tensor in inputs if tensor.ndim), 1)
            self.calls.append(Call(Entry(f"{index:09}", "", rows, rows, 0, 0, 0), inputs))
        self.outputs = self.describe_outputs(model.runner.output_names, gate.outputs)
        for call in self.calls:
            call.hashes = self.hashes(call.inputs)
        self.calibrated: set[int] = set()
        """The rows that calibration has seen."""

    def _tensors(self, feed: graph.Feed) -> list[Tensor]:
        with _running("A batch cannot be held in torch's tensors, as the gate needs"):
            return [torch.from_numpy(feed[name].copy()) for name in self.signature.names]

    def _has_rows(self, answered: object) -> bool:
        """In every batch: an output may be as long as the first few by chance."""
        return all(
            tensor.ndim and is_batched([*call.shapes, tensor.shape])
            for call in self.calls
            for tensor in self.reference(call)
        )

    def holds_out(self, row: int) -> bool:
        return row not in self.calibrated

    def set_apart(self, calibration: CalibrationSet) -> None:
        """The rows of another set, which calibrates, count for nothing here."""
        self.calibrated = {row for feed in calibration for row in self.hashes(self._tensors(feed))}

    def divide(self, fixed_batch: bool) -> CalibrationSet:
        """Give some of the rows to calibration."""
        self.calibrated = holdout.for_unguarded_engine(self.calls)
        chosen = list(holdout.calibration_rows(self))

        def read(index: int) -> graph.Feed:
            arrays = (tensor.numpy() for tensor in holdout.take(*chosen[index], fixed_batch))
            return dict(zip_equal(self.signature.names, arrays))

        return CalibrationSet(len(chosen), read)


class _Unread(Sequence[Tensor]):
    def __init__(self, read: functools.partial[list[Tensor]]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]

    def __len__(self) -> int:
        return len(self._read())


def _shapes(inputs: Sequence[Tensor]) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in inputs)


@contextlib.contextmanager
def _running(failure: str) -> Iterator[None]:
    try:
        yield
    except Declined:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise ServeTuneError(
            f"{failure} ({one_line(error)}). Mend that, or build without the gate (--no-gate)."
        ) from error
