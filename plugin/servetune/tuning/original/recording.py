"""The recorded calls of one signature: read, screened, and reproduced by the original."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from servetune.accuracy.rules import check_names
from servetune.errors import Damaged, ServeTuneError, Untunable
from servetune.model import structure
from servetune.model.answers import squash_of
from servetune.model.decisions import Decisions
from servetune.model.decoding import DecodingStep
from servetune.model.generators import steps_of
from servetune.policy import Job, Task
from servetune.store.manifests import Outputs
from servetune.store.samples import decode_sample, origin_of
from servetune.store.traffic import TrafficStore
from servetune.traffic.counts import expected_mix
from servetune.traffic.layout import Shapes
from servetune.traffic.reservoir import Entry, least_chance
from servetune.tuning.calibration.screening import IN_TRAFFIC, Screen
from servetune.tuning.original.hidden_states import hidden_states
from servetune.tuning.original.module import RANDOM, Original, reproduces
from servetune.tuning.original.rows_apart import try_rows_apart
from servetune.tuning.original.samples import Call, RowsApart, Samples
from servetune.tuning.shapes.resize import tiled
from servetune.versions import zip_equal

_REPRODUCED = 4
_UNCOUNTED_STEPS = 64
_BATCHED = 0.02  # of the calls
_NOT_REPRODUCED = (
    "The module that a fresh initialize gives does not reproduce the recorded answers, so an "
    "engine built from it would be wrong."
)
_GIVE_LOAD = "Pass load= to tune(): a function that makes the module, and all that it depends on."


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


def screened(calls: Sequence[Call]) -> tuple[list[Call], Screen]:
    """Without those that hold NaN, infinity or absurd values."""
    screen = Screen(map(_arrays, calls), IN_TRAFFIC)
    if not screen.sound:
        raise Untunable("Every recorded call holds NaN or infinity.", "Check the preprocessing.")
    return [calls[index] for index in screen.sound], screen


def _arrays(call: Call) -> dict[int, np.ndarray]:
    return dict(enumerate(map(structure.to_numpy, call.inputs)))


class Recording(Samples):
    original: Original
    absurd_share = 0.0
    """Of the recorded calls, those that screening left out."""

    def __init__(self, original: Original, traffic: TrafficStore, task: Task, job: Job) -> None:
        self._traffic, self._settings = traffic, job.settings
        entries = sorted(traffic.entries(), key=lambda entry: -entry.chance)
        self._known, self._least_chance = set(entries), least_chance(entries)
        self.recorded_rows = sum(entry.new_rows for entry in entries)
        recent = [entry for entry in entries if entry.time >= task.since]
        older = [] if task.only_since else [e for e in entries if e.time < task.since]
        calls = list(read_calls(traffic, [*recent, *older[: len(recent)]]))
        if not calls:
            raise ServeTuneError("No recorded sample could be read. Recording goes on.")
        sound, self.screen = screened(calls)
        super().__init__(original, sound, job.settings.max_sample_bytes)
        self.steps = job.steps.get(steps_of(original.signature.module)) or _UNCOUNTED_STEPS
        self.absurd_share = 1 - len(sound) / len(calls)

        cheap = sorted(self.calls, key=lambda call: call.entry.size)[: len(self.calls) // 2 + 1]
        probes = self._answerable(cheap[:: len(cheap) // _REPRODUCED + 1])
        original.prove_pure([call.inputs for call in probes])
        assert original.result is not None
        self._origin = origin_of(job.fingerprint, structure.structure_id(original.result))
        self._forget_foreign(self.calls)
        for call in [call for call in cheap if call.outputs][:_REPRODUCED]:
            if not reproduces(call.outputs, original(call.inputs)):
                # Rare dropout can leave the two calls of the proof equal, and show only here.
                remedy = "Load every weight in initialize." if job.model_dir else _GIVE_LOAD
                raise Untunable(_NOT_REPRODUCED, " ".join(RANDOM) if original.draws else remedy)
        self.outputs = self._outputs(original.result, job)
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

    def _outputs(self, result: structure.Node, job: Job) -> Outputs:
        names, kinds = structure.output_names(result), job.settings.gate.outputs
        # A setting may be meant for another module's output; one for none is a typo.
        check_names(kinds if job.outputs else (), [*names, *(job.outputs or ())])
        own = {name: kind for name, kind in kinds.items() if name in names}
        squash = squash_of(self.original.module)
        found = self.describe_outputs(names, own, squash)
        rules = found.rules
        if self.signature.module in job.inner:
            # A cosine of 0.99 in Whisper's encoder changes the decoder's words.
            loose = {rule.name for rule in rules if rule.kind == "embedding"} - kinds.keys()
            rules = tuple(rule.but(kind="values") if rule.name in loose else rule for rule in rules)
        elif unclear := {
            i for i, r in enumerate(rules) if r.kind == "unclear" and r.name not in own
        }:
            pooled = unclear & hidden_states(self.original, self.calls[0].inputs)
            if more := {names[index]: "embedding" for index in pooled}:
                rules = self.describe_outputs(names, more | own, squash).rules
        return found.but(structure=structure.structure_id(result), rules=rules)

    def _hash(self, calls: Iterable[Call]) -> None:
        for call in calls:
            call.hashes = self.hashes(call.inputs)
            call.typical = call.entry.chance >= self._least_chance

    @functools.cached_property
    def runs_row_by_row(self) -> bool:
        """Whether nearly all calls have one row, and a batch's answer is that of its rows apart."""
        singles = [call for call in self.calls if len(call.hashes) == 1]
        if not self.outputs.batched or len(singles) < max(2, (1 - _BATCHED) * len(self.calls)):
            return False
        rows = [tiled(call.inputs, singles[0].shapes) for call in singles[:3]]
        try:
            apart = [torch.cat(parts) for parts in zip_equal(*map(self.original, rows))]
            batch = [torch.cat(t) if t[0].ndim else t[0] for t in zip_equal(*rows)]
            return reproduces(self.original(batch), apart)
        except (RuntimeError, IndexError, ValueError):
            return False

    @functools.cached_property
    def rows_apart(self) -> RowsApart | None:
        """A decoding step's close call is made again as it came."""
        is_step = isinstance(self.original.module, DecodingStep)
        has_close_calls = self._settings.close_calls and Decisions(self.outputs)
        return try_rows_apart(self) if has_close_calls and not is_step else None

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
        calls = [call for call in read if self.screen.admits(_arrays(call))]
        self._forget_foreign(calls)
        self._hash(calls)
        self.calls += calls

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

    def value_ranges(self) -> list[tuple[float, float]]:
        """The lowest and highest value seen in each input."""
        return [
            (min(t.min().item() for t in tensors), max(t.max().item() for t in tensors))
            for tensors in zip_equal(*(call.inputs for call in self.calls))
        ]

    def share_outside(self, limits: Sequence[tuple[float, float]]) -> float:
        """Of the calls, those with a value that these guards would turn away."""

        def outside(call: Call) -> bool:
            pairs = zip_equal(call.inputs, limits)
            return any(t.min().item() < low or t.max().item() > high for t, (low, high) in pairs)

        return sum(map(outside, self.calls)) / len(self.calls)
