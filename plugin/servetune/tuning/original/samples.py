"""The recorded calls of one signature: cleaned, split, and answered by the original."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from servetune.accuracy.rules import Answer, check_names, infer_rules
from servetune.errors import Damaged, ServeTuneError, Untunable
from servetune.model import structure
from servetune.model.answers import answer
from servetune.model.task import squash_of
from servetune.policy import Job, Task
from servetune.store.manifests import Outputs
from servetune.store.samples import decode_sample, origin_of
from servetune.store.traffic import TrafficStore
from servetune.traffic.counts import expected_mix
from servetune.traffic.layout import Shapes, shape_class
from servetune.traffic.reservoir import Entry, least_chance
from servetune.traffic.rows import find_mask, is_batched, is_held_out, row_hashes
from servetune.tuning.original.module import RANDOM, Original, reproduces
from servetune.tuning.shapes.resize import tiled

CALIBRATION_ROWS = 256

_ABSURD = 100  # times the size that nine calls in ten stay below
_RULE_ROWS = 96
_REPRODUCED = 4
_MASKING = 0.05  # of the calls: an input that holds minus infinity this often is a mask
_BATCHED = 0.02  # of the calls
_NOT_REPRODUCED = (
    "The module that a fresh initialize gives does not reproduce the recorded answers, so an "
    "engine built from it would be wrong."
)


@dataclass(eq=False)
class Call:
    entry: Entry
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor] = ()
    """The original's, if known."""
    origin: str = ""
    hashes: Sequence[int] = ()
    typical: bool = True
    """False if only its rarity has kept it in the sample."""

    @property
    def shapes(self) -> Shapes:
        return tuple(tuple(tensor.shape) for tensor in self.inputs)

    def magnitudes(self, masks: Collection[int] = ()) -> list[float]:
        """The largest float of each input. Not finite if any of them is not.

        In `masks`, what stands for minus infinity is left out.
        """
        inputs = (t.where(~_hidden(t), 0) if i in masks else t for i, t in enumerate(self.inputs))
        return [float(t.abs().max()) if t.is_floating_point() else 0.0 for t in inputs]


def _hidden(tensor: Tensor) -> Tensor:
    """Where an additive mask hides a position."""
    return tensor <= -1e4


def read_calls(traffic: TrafficStore, entries: Iterable[Entry]) -> Iterator[Call]:
    """Damaged samples are deleted; empty ones, and those just evicted, are passed over."""
    for entry, data in traffic.samples(list(entries)):
        try:
            if data:
                sample = decode_sample(data)
                if all(tensor.numel() for tensor in sample.inputs):
                    yield Call(entry, *sample)
            elif data is not None:
                raise Damaged
        except Damaged:
            traffic.delete([entry])


class Ceilings(NamedTuple):
    """For each input, the size above which a value is absurd."""

    sizes: np.ndarray
    masks: set[int]
    """The inputs that are added to attention's scores, to hide positions."""


def ceilings(calls: Sequence[Call]) -> Ceilings:
    def is_masking(tensor: Tensor) -> bool:
        hidden = tensor[_hidden(tensor)] if tensor.is_floating_point() else tensor[:0]
        return bool(hidden.numel() and hidden.min() == hidden.max() and tensor.max() < 1e4)

    found = Counter(i for c in calls for i, t in enumerate(c.inputs) if t.ndim and is_masking(t))
    masks = {index for index, count in found.items() if count > max(2, _MASKING * len(calls))}
    sizes = np.array([call.magnitudes(masks) for call in calls])
    sizes = sizes[np.isfinite(sizes).all(axis=1)]
    if not len(sizes):
        raise Untunable("Every recorded call holds NaN or infinity.", "Check the preprocessing.")
    usual = np.quantile(sizes, 0.9, axis=0, method="lower")
    return Ceilings(_ABSURD * np.where(usual > 0, usual, np.minimum(sizes.max(axis=0), 1e4)), masks)


def is_sane(call: Call, limits: Ceilings) -> bool:
    return bool((np.array(call.magnitudes(limits.masks)) <= limits.sizes).all())


def common_mask(names: Sequence[str], calls: Sequence[Call]) -> int | None:
    """The input that is the mask in nearly all calls."""
    found = Counter(find_mask(names, [*map(structure.to_numpy, c.inputs)]) for c in calls[:200])
    mask, count = found.most_common(1)[0]
    return mask if count >= 0.9 * found.total() else None


def calibration_rows(
    calls: Iterable[Call], batched: bool, limit: int = CALIBRATION_ROWS
) -> list[list[Tensor]]:
    """Rows that the gate never sees, drawn in turn from every class of shapes, and the rare."""
    by_class: defaultdict[tuple[str, bool], list[Call]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: call.entry.digest):
        if not all(map(is_held_out, call.hashes)):
            by_class[shape_class(call.shapes), call.entry.boost > 0].append(call)
    batches: list[list[Tensor]] = []
    taken = 0
    for turn in itertools.zip_longest(*by_class.values()):
        for call in filter(None, turn):
            rows = [row for row, key in enumerate(call.hashes) if not is_held_out(key)]
            batches.append([t[rows] if batched and t.ndim else t for t in call.inputs])
            taken += len(rows)
        if taken >= limit:
            break
    return batches


class Samples:
    def __init__(
        self,
        original: Original,
        traffic: TrafficStore,
        task: Task,
        job: Job,
    ) -> None:
        self.original, self.signature = original, original.signature
        self._traffic, self._settings = traffic, job.settings
        self._inner = self.signature.module in job.inner
        self._all_outputs = job.outputs
        entries = sorted(traffic.entries(), key=lambda entry: -entry.chance)
        self._known, self._least_chance = set(entries), least_chance(entries)
        self.recorded_rows = sum(entry.new_rows for entry in entries)
        recent = [entry for entry in entries if entry.time >= task.since]
        older = [] if task.only_since else [e for e in entries if e.time < task.since]
        calls = list(read_calls(traffic, [*recent, *older[: len(recent)]]))
        if not calls:
            raise ServeTuneError("No recorded sample could be read. Recording goes on.")
        self._ceilings = ceilings(calls)
        self.calls = [call for call in calls if is_sane(call, self._ceilings)]
        self.absurd_share = 1 - len(self.calls) / len(calls)
        self._cached_bytes = 0

        cheap = sorted(self.calls, key=lambda call: call.entry.size)[: len(self.calls) // 2 + 1]
        probes = self._answerable(cheap[:: len(cheap) // _REPRODUCED + 1])
        original.prove_pure([call.inputs for call in probes])
        assert original.result is not None
        self._origin = origin_of(job.fingerprint, structure.structure_id(original.result))
        self._forget_foreign(self.calls)
        for call in [call for call in cheap if call.outputs][:_REPRODUCED]:
            if not reproduces(call.outputs, original(call.inputs)):
                # Rare dropout can leave the two calls of the proof equal, and show only here.
                remedy = " ".join(RANDOM) if original.draws else "Load every weight in initialize."
                raise Untunable(_NOT_REPRODUCED, remedy)
        self.outputs = self._describe_outputs(original.result)
        self._hash(self.calls)

    def _answerable(self, calls: Sequence[Call]) -> list[Call]:
        """Samples outlive a version, and this one may reject some."""
        answered, failure = [], None
        for call in calls:
            try:
                self.original(call.inputs)
                answered.append(call)
            except (RuntimeError, IndexError, ValueError, TypeError) as error:
                failure = error
        if not answered:
            kind = type(failure).__name__  # its text may quote a user's input
            raise ServeTuneError(f"The module rejects the recorded calls with {kind}.") from failure
        return answered

    def _forget_foreign(self, calls: Iterable[Call]) -> None:
        for call in calls:
            if call.origin != self._origin:
                call.outputs = ()

    def _describe_outputs(self, result: structure.Node) -> Outputs:
        answered, rows = [], 0
        for call in sorted(self.calls, key=lambda call: not call.outputs):
            if rows < _RULE_ROWS and (outputs := self.reference(call)):
                answered.append((call, outputs))
                rows += call.entry.rows
        batched = all(is_batched(t.shape for t in (*c.inputs, *o)) for c, o in answered)
        batched = batched and all(is_batched(call.shapes) for call in self.calls)
        mask = common_mask(self.signature.names, self.calls) if batched else None
        names = structure.output_names(result)
        kinds = self._settings.gate.outputs
        # A setting may be meant for another module's output; one for none is a typo.
        check_names(kinds if self._all_outputs else (), [*names, *(self._all_outputs or ())])
        rules = infer_rules(
            names,
            [answer(call.inputs, outputs, batched, mask) for call, outputs in answered],
            {name: kind for name, kind in kinds.items() if name in names},
            self.original.class_counts(),
            squash_of(self.original.module),
        )
        if self._inner:  # a cosine of 0.99 in Whisper's encoder changes the decoder's words
            loose = {rule.name for rule in rules if rule.kind == "embedding"} - kinds.keys()
            rules = tuple(rule.but(kind="values") if rule.name in loose else rule for rule in rules)
        return Outputs(
            structure=structure.structure_id(result),
            dtypes=tuple(structure.dtype_name(tensor.dtype) for tensor in answered[0][1]),
            rules=rules,
            batched=batched,
            mask=mask,
        )

    def _hash(self, calls: Iterable[Call]) -> None:
        for call in calls:
            arrays = [structure.to_numpy(tensor) for tensor in call.inputs]
            batched = self.outputs.batched and is_batched(call.shapes)
            call.hashes = row_hashes(arrays, self.outputs.mask, batched)
            call.typical = call.entry.chance >= self._least_chance

    @property
    def is_rough(self) -> bool:
        """Whether the original itself computes in 16 bits."""
        return bool(self.signature.autocast or {"float16", "bfloat16"} & set(self.outputs.dtypes))

    @property
    def additive_masks(self) -> set[int]:
        return self._ceilings.masks

    @functools.cached_property
    def runs_row_by_row(self) -> bool:
        """Whether nearly all calls have one row, and a batch's answer is that of its rows apart."""
        singles = [call for call in self.calls if len(call.hashes) == 1]
        if not self.outputs.batched or len(singles) < max(2, (1 - _BATCHED) * len(self.calls)):
            return False
        rows = [tiled(call.inputs, singles[0].shapes) for call in singles[:3]]
        try:
            apart = [torch.cat(parts) for parts in zip(*map(self.original, rows), strict=True)]
            batch = [torch.cat(t) if t[0].ndim else t[0] for t in zip(*rows, strict=True)]
            return reproduces(self.original(batch), apart)
        except (RuntimeError, IndexError, ValueError):
            return False

    def has_room(self, times: float) -> bool:
        """Whether the sample may grow to this many times its size."""
        rows = times * sum(call.entry.rows for call in self.calls)
        size = times * sum(call.entry.size for call in self.calls)
        return rows <= self._settings.max_samples and size <= self._settings.max_sample_bytes

    def refresh(self) -> None:
        """Take in what has been recorded since, up to twice the usual number of rows."""
        stored = self._traffic.entries()
        self._least_chance = least_chance(stored)
        entries = sorted(set(stored) - self._known, key=lambda entry: -entry.chance)
        self._known.update(entries)
        if sum(call.entry.size for call in self.calls) > self._settings.max_sample_bytes * 1.5:
            return
        room = 2 * self._settings.max_samples - sum(call.entry.rows for call in self.calls)
        read = read_calls(self._traffic, entries[: max(room, 0)])
        calls = [call for call in read if is_sane(call, self._ceilings)]
        self._forget_foreign(calls)
        self._hash(calls)
        self.calls += calls

    def reference(self, call: Call) -> Sequence[Tensor]:
        """The original's outputs; none if it rejects the call."""
        if call.outputs:
            return call.outputs
        outputs: Sequence[Tensor] = ()
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            outputs = self.original(call.inputs)
        self._cached_bytes += sum(tensor.nbytes for tensor in outputs)
        if self._cached_bytes < self._settings.max_sample_bytes:
            call.outputs = outputs
        return outputs

    def answer(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Answer:
        return answer(inputs, outputs, self.outputs.batched, self.outputs.mask)

    def calibration(self) -> list[list[Tensor]]:
        return calibration_rows(self.calls, self.outputs.batched)

    def mix(self) -> dict[Shapes, float]:
        """The expected share of each shape. Every sample's shape has some."""
        mix = expected_mix(self._traffic.counts().values())
        weight = (1e-3 if mix else 1.0) / len(self.calls)
        for call in self.calls:
            mix[call.shapes] = mix.get(call.shapes, 0.0) + weight
        return {shapes: share for shapes, share in mix.items() if all(map(math.prod, shapes))}

    def counted_calls(self) -> int:
        recent = (counts.recent for counts in self._traffic.counts().values())
        return sum(count for pairs in recent for _, count in pairs) or len(self.calls)

    def on_device(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self.original.device) for tensor in inputs]

    def value_ranges(self) -> list[tuple[float, float]]:
        """The lowest and highest value seen in each input."""
        ranges = []
        for tensors in zip(*(call.inputs for call in self.calls), strict=True):
            extremes = torch.tensor(
                [[t.min().item(), t.max().item()] for t in tensors], dtype=torch.float64
            )
            ranges.append((float(extremes.min()), float(extremes.max())))
        return ranges

    def share_outside(self, limits: Sequence[tuple[float, float]]) -> float:
        """Of the calls, those with a value that these guards would turn away."""

        def outside(call: Call) -> bool:
            pairs = zip(call.inputs, limits, strict=True)
            return any(t.min().item() < low or t.max().item() > high for t, (low, high) in pairs)

        return sum(map(outside, self.calls)) / len(self.calls)
