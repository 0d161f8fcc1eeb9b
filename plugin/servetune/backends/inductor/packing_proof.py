"""Proving on the calibration set that a program's answers do not depend on its padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from servetune.backends.inductor.lowering import Lowered
from servetune.backends.inductor.packing import Packing, is_by_row
from servetune.backends.inductor.program import ATTENTION, Program, arguments_of, kind
from servetune.backends.interface import Order
from servetune.traffic.profile import Profile
from servetune.traffic.rows import has_trailing_padding
from servetune.versions import zip_equal

_PROOFS = 3, 12
_ROUNDING = 0.01  # standard deviations
_WIDEST_HEAD = 256

Batch = Sequence[Tensor]


def find_packing(program: Program, batches: Sequence[Batch], order: Order) -> Packing | None:
    """Its guards need a float among the outputs."""
    mask, seen = order.mask, program.seen
    if mask is None or not any(seen[node].dtype.is_floating_point for node in program.outputs):
        return None
    padded = [batch for batch in batches if not batch[mask].all()]
    witnesses = [b for b in padded if has_trailing_padding(b[mask].numpy(force=True))][: _PROOFS[1]]
    shape = program.example[mask].shape
    layers = (seen[product.input].shape for product in program.products if product.is_layer)
    if len(witnesses) < _PROOFS[0] or not any(each[:-1] == shape for each in layers):
        return None
    fillers = {}
    for index, example in enumerate(program.example):
        if index != mask and example.shape == shape:
            values = torch.cat([batch[index][batch[mask] == 0] for batch in witnesses])
            if values.min() == values.max():
                fillers[index] = float(values[0])
    packing = Packing(mask=mask, fillers=fillers)
    lowered = Lowered(program, {}, packing)
    try:
        for batch in witnesses:
            real = batch[mask] != 0
            pairs = zip_equal(lowered.answer(batch, int(real.sum())), program.run(batch))
            if not all(_is_same(*pair, real if order.padding_unused else None) for pair in pairs):
                return None
        calls = [*witnesses, _longest(witnesses[0], mask, order)]
        return packing.but(by_row=_attention_by_row(program, calls, mask))
    except (RuntimeError, IndexError):  # as where another axis is as long as the example's mask
        return None


def _is_same(found: Tensor, expected: Tensor, real: Tensor | None) -> bool:
    if real is not None and expected.shape[:2] == real.shape:
        found, expected = found[real], expected[real]
    spread = expected.double().std() if expected.numel() > 1 else expected.abs()
    return bool(((found.double() - expected.double()).abs() <= _ROUNDING * spread).all())


def _longest(batch: Batch, mask: int, order: Order) -> list[Tensor]:
    """Its first positions over and over: a window of attention may be longer than any sample."""
    length = Profile.from_dict(order.profiles[-1])[order.inputs[mask]][2][1]
    repeated = torch.arange(length) % int(batch[mask].count_nonzero(1).min())
    return [t[:, repeated] if t.shape[:2] == batch[mask].shape else t for t in batch]


def _attention_by_row(program: Program, calls: Sequence[Batch], mask: int) -> tuple[str, ...]:
    def suits(node: Any) -> bool:
        given = arguments_of(node)
        shapes = {program.seen[given[name]].shape for name in ("query", "key", "value")}
        shape, plain = program.seen[node].shape, not (given["is_causal"] or given["dropout_p"])
        if shapes != {shape} or len(shape) != 4 or not (plain and given["attn_mask"]):
            return False
        fits = shape[3] % 8 == 0 and shape[3] <= _WIDEST_HEAD
        return fits and (shape[0], shape[2]) == program.example[mask].shape

    attention = [node for node in program.product_of if kind(node) == ATTENTION and suits(node)]
    holds = {arguments_of(node)["attn_mask"]: True for node in attention}
    for call in calls:

        def look(node: Any, value: Any, _: object, real: Tensor = call[mask] != 0) -> None:
            if node in holds:
                holds[node] &= bool(is_by_row(value, real))

        program.run(call, look)
    return tuple(node.name for node in attention if holds[arguments_of(node)["attn_mask"]])
