"""Proving that padding can be cut or added without changing the original's answers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from servetune.accuracy.compare import distances
from servetune.backends.padded import padded
from servetune.model.answers import rows_first
from servetune.model.cutter import Cutter, Split
from servetune.model.memory import TooLittleMemory, is_out_of_memory
from servetune.model.structure import to_numpy
from servetune.store.manifests import Cut, Route
from servetune.store.records import Export
from servetune.traffic.envelope import Envelope
from servetune.traffic.layout import BATCH
from servetune.traffic.padding import Padding
from servetune.traffic.rows import has_trailing_padding, is_held_out
from servetune.tuning.original.recording import Recording
from servetune.tuning.original.samples import Call
from servetune.tuning.shapes.resize import tiled
from servetune.tuning.shapes.run_cost import LEAST_COST
from servetune.versions import zip_equal

_PROOFS = 12
_PROOF_ROWS = 48
_FEWEST_SPLITS = 3
_TOLERANCE = 0.01  # standard deviations: rounding, and no more
_WORTH_CUTTING = 0.1
_SURVEYED = 256


def _sequence_axis(samples: Recording, export: Export) -> str | None:
    mask = samples.outputs.mask
    axis = None if mask is None else list(export.envelope.layout.inputs.values())[mask][1]
    return axis if isinstance(axis, str) and axis != BATCH else None


def _witnesses(samples: Recording, envelope: Envelope) -> list[Call]:
    calls: list[Call] = []
    rows = 0
    for call in samples.calls:
        usable = any(map(is_held_out, call.hashes)) and envelope.admits(call.shapes)
        if usable and (rows < _PROOF_ROWS or len(calls) < 3) and len(calls) < _PROOFS:
            calls.append(call)
            rows += len(call.hashes)
    return calls


def _unchanged(samples: Recording, call: Call, found: Sequence[Tensor]) -> bool:
    expected = samples.reference(call)
    return not expected or _is_near(samples, call.inputs, expected, found)


def _is_near(
    samples: Recording,
    inputs: Sequence[Tensor],
    expected: Sequence[Tensor],
    found: Sequence[Tensor],
) -> bool:
    candidate = rows_first(found, samples.outputs.batched)
    original = samples.answer(inputs, expected)
    worst = max(distances(samples.outputs.rules, original, candidate, worst=True))
    return worst <= _TOLERANCE * (10 if samples.is_rough else 1)


def _cut_witnesses(samples: Recording, cutter: Cutter, envelope: Envelope) -> list[Call]:
    """Only a call that loses something can show that this is harmless."""
    admitted = (call for call in samples.calls if envelope.admits(call.shapes))
    cut = (call for call in admitted if cutter.cut(call.inputs)[0] is not call.inputs)
    return list(itertools.islice(cut, _PROOFS))


def _split_witnesses(samples: Recording, cutter: Cutter, envelope: Envelope) -> list[Call]:
    """The smaller batches, since the original runs each twice. They are split at the finest."""
    admitted = (call for call in samples.calls[:_SURVEYED] if envelope.admits(call.shapes))
    split = [call for call in admitted if _parts(cutter, call.inputs, envelope)]
    return sorted(split, key=lambda call: call.entry.size)[: 2 * _PROOFS : 2]


def _parts(cutter: Cutter, inputs: Sequence[Tensor], envelope: Envelope) -> Split | None:
    split = cutter.split(inputs, LEAST_COST)
    shapes = (tuple(t.shape for t in cutter.cut(p)[0]) for p in (split.parts if split else ()))
    return split if all(map(envelope.admits, shapes)) else None


def within_proof(route: Route, samples: Recording) -> Route:
    """With its cut, or its padding, held to inputs of the kind that proved it."""
    envelope, mask = route.envelope, samples.outputs.mask
    if route.cut:
        cutter = Cutter(route.cut, envelope.layout)
        found: list[set[float]] = [set() for _ in envelope.layout.inputs]
        proved = [call.inputs for call in _cut_witnesses(samples, cutter, envelope)]
        for call in _split_witnesses(samples, cutter, envelope) if route.run_cost else ():
            if split := cutter.split(call.inputs, LEAST_COST):
                proved += split.parts
        for index, piece in itertools.chain(*map(cutter.removed, proved)):
            if piece.numel():
                found[index].update((piece.min().item(), piece.max().item()))
        fillers = tuple(min(values) if len(values) == 1 else None for values in found)
        return route.but(fillers=fillers if any(found) else ())
    if route.padding and mask is not None and set(route.padding.axes) - {BATCH}:
        masks = (to_numpy(call.inputs[mask]) for call in _witnesses(samples, envelope))
        return route.but(trailing_padding=all(map(has_trailing_padding, masks)))
    return route


class Unpadding(NamedTuple):
    cut: Cut
    whole: bool
    """Whether cutting whole calls pays."""
    splits: bool
    """Whether a batch may also be split, so that each part is cut to its own length."""


def find_cut(samples: Recording, export: Export, padding_unused: bool) -> Unpadding | None:
    """A cut, if traffic has trailing padding and no answer depends on it."""
    axis, mask, envelope = _sequence_axis(samples, export), samples.outputs.mask, export.envelope
    if axis is None or mask is None or (envelope.conditions and not _any_length(export, axis)):
        return None
    per_position = any(axis in dims for dims in export.outputs)
    if any("?" in dims for dims in export.outputs) or (per_position and not padding_unused):
        return None
    cut = Cut(
        mask=mask,
        axis=axis,
        shortest=envelope.boxes[-1].min[envelope.layout.axes.index(axis)],
        outputs=export.outputs if per_position else (),
    )
    cutter = Cutter(cut, envelope.layout)
    sampled = [call.inputs for call in samples.calls[:_SURVEYED] if envelope.admits(call.shapes)]
    before = sum(inputs[mask].numel() for inputs in sampled)
    after = sum(cutter.cut(inputs)[0][mask].numel() for inputs in sampled)
    witnesses = _cut_witnesses(samples, cutter, envelope)
    cuts = bool(witnesses) and after < (1 - _WORTH_CUTTING) * before
    real = sum(int(inputs[mask].count_nonzero()) for inputs in sampled)
    splits = real < (1 - 2 * _WORTH_CUTTING) * after and _splits(samples, export, cutter)
    if not (cuts or splits):
        return None
    for call in witnesses:
        inputs, length = cutter.cut(call.inputs)
        if not _unchanged(samples, call, cutter.fill(samples.original(inputs), length)):
            return None
    return Unpadding(cut, cuts, splits)


def _splits(samples: Recording, export: Export, cutter: Cutter) -> bool:
    """Whether a row's answer depends neither on its padding nor on the other rows."""
    envelope = export.envelope
    tensors = (*filter(None, envelope.layout.inputs.values()), *export.outputs)
    if any(dims[:1] != (BATCH,) or BATCH in dims[1:] for dims in tensors):
        return False
    witnesses = [c for c in _split_witnesses(samples, cutter, envelope) if samples.reference(c)]
    if len(witnesses) < _FEWEST_SPLITS:
        return False

    def in_parts(inputs: Sequence[Tensor]) -> list[Tensor]:
        split = cutter.split(inputs, LEAST_COST)
        assert split is not None
        cut = [cutter.cut(part) for part in split.parts]
        return cutter.join(split, [samples.original(part) for part, _ in cut], cut[0][1])

    try:
        if not all(_unchanged(samples, call, in_parts(call.inputs)) for call in witnesses):
            return False
        return all(
            _is_near(samples, inputs, samples.original(inputs), in_parts(inputs))
            for inputs in _extremes(witnesses[0].inputs, envelope, samples.outputs.mask)
        )
    except Exception as error:  # a module may reject a part in any way
        if is_out_of_memory(error):
            raise TooLittleMemory("memory ran out in a trial of splitting.") from error
        return False


def _extremes(
    inputs: Sequence[Tensor], envelope: Envelope, mask: int | None
) -> Iterator[list[Tensor]]:
    """The call at the largest size of each axis in turn. Long calls may take another path."""
    layout = envelope.layout
    sizes = layout.sizes([tensor.shape for tensor in inputs]) or ()
    for index, axis in enumerate(layout.axes):
        for size in range(envelope.boxes[-1].max[index], sizes[index], -1):
            shapes = layout.shapes((*sizes[:index], size, *sizes[index + 1 :]))
            if envelope.admits(shapes):
                if axis == BATCH:
                    yield tiled(inputs, shapes)
                else:
                    yield padded(inputs, shapes, mask, envelope.limits)
                break


def _any_length(export: Export, axis: str) -> bool:
    envelope = export.envelope
    index, wide = envelope.layout.axes.index(axis), envelope.boxes[-1]
    lengths = range(wide.min[index], wide.max[index] + 1)
    return all(
        envelope.meets_conditions((*wide.opt[:index], length, *wide.opt[index + 1 :]))
        for length in lengths[:512]
    )


def find_padding(samples: Recording, export: Export) -> Padding:
    """The axes that can be padded, with no buckets yet. With none, shapes must match exactly."""
    envelope, mask = export.envelope, samples.outputs.mask
    layout, witnesses = envelope.layout, _witnesses(samples, envelope)
    if any("?" in dims for dims in export.outputs):
        witnesses = []

    def proved(axis: str) -> bool:
        index = layout.axes.index(axis)
        padding = Padding(layout=layout, axes=(axis,), buckets=(), outputs=export.outputs)
        tried = 0
        for call in witnesses:
            sizes = list(layout.sizes(call.shapes) or ())
            sizes[index] = min(sizes[index] + 1 + sizes[index] // 2, envelope.boxes[-1].max[index])
            shapes = layout.shapes(tuple(sizes))
            if shapes != call.shapes and envelope.admits(shapes):
                try:
                    outputs = samples.original(padded(call.inputs, shapes, mask, envelope.limits))
                except Exception as error:  # a module may reject padding in any way
                    if is_out_of_memory(error):
                        raise TooLittleMemory("memory ran out in a trial of padding.") from error
                    return False
                windows = padding.windows(call.shapes)
                own = [tensor[window] for tensor, window in zip_equal(outputs, windows)]
                if not (
                    all(t.isfinite().all() for t in outputs) and _unchanged(samples, call, own)
                ):
                    return False
                tried += 1
        return tried > 0

    wanted = [BATCH if samples.outputs.batched else None, _sequence_axis(samples, export)]
    axes = tuple(axis for axis in wanted if axis and axis in layout.axes and proved(axis))
    return Padding(layout=layout, axes=axes, buckets=(), outputs=export.outputs, mask=mask)
