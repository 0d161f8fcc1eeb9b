"""Calls to judge a candidate on, with the original's answers."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from servetune.accuracy.rules import Answer, infer_rules
from servetune.model import structure
from servetune.model.answers import answer
from servetune.store.manifests import Outputs
from servetune.traffic.layout import Shapes
from servetune.traffic.reservoir import Entry
from servetune.traffic.rows import find_mask, is_batched, is_held_out, row_hashes
from servetune.traffic.signature import Signature
from servetune.tuning.original.decoder import Decoder

_RULE_ROWS = 96


class Reference(Protocol):
    """The original: a module in the builder, and a float ONNX model in the library."""

    signature: Signature
    device: torch.device
    """Where its candidates take their inputs."""

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    def as_served(self, inputs: Sequence[Tensor]) -> object: ...

    def class_counts(self) -> set[int]: ...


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

    @functools.cached_property
    def shapes(self) -> Shapes:
        return tuple(tuple(tensor.shape) for tensor in self.inputs)


class RowsApart(NamedTuple):
    """What was found when the original answered rows without the rest of their batch."""

    cost: float
    """One row's share of the time of a usual batch."""
    changes: Mapping[str, float]
    """For each reading, the most that a margin changed."""

    def mend(self, errors: Mapping[str, float]) -> bool:
        """Whether such an answer is clearly better than that of an engine with these errors."""
        return all(4 * change <= errors.get(name, 0) for name, change in self.changes.items())


class Samples:
    outputs: Outputs
    """Set by whoever makes one, with `describe_outputs`; and then each call's hashes."""
    steps = 0.0
    """If the calls are decoding steps, or an encoder's before them, how many a sequence has."""
    decoder: Decoder | None = None
    """If they are an encoder's."""

    def __init__(self, original: Reference, calls: list[Call], room: int) -> None:
        """Up to `room` bytes of the original's answers are kept."""
        self.original, self.signature, self.calls = original, original.signature, calls
        self._room = room

    def describe_outputs(
        self, names: Sequence[str], kinds: Mapping[str, Any], squash: Any = None
    ) -> Outputs:
        answered, rows = [], 0
        for call in sorted(self.calls, key=lambda call: not call.outputs):
            if rows < _RULE_ROWS and (outputs := self.reference(call)):
                answered.append((call, outputs))
                rows += call.entry.rows
        batched = self._has_rows(answered) and all(is_batched(call.shapes) for call in self.calls)
        mask = self._common_mask() if batched else None
        answers = [answer(call.inputs, outputs, batched, mask) for call, outputs in answered]
        return Outputs(
            structure="",
            dtypes=tuple(structure.dtype_name(tensor.dtype) for tensor in answered[0][1]),
            rules=infer_rules(names, answers, kinds, self.original.class_counts(), squash),
            batched=batched,
            mask=mask,
        )

    def _has_rows(self, answered: Sequence[tuple[Call, Sequence[Tensor]]]) -> bool:
        return all(is_batched([*c.shapes, *(t.shape for t in outputs)]) for c, outputs in answered)

    def _common_mask(self) -> int | None:
        """The input that is the mask in nearly all calls."""
        calls = ([*map(structure.to_numpy, call.inputs)] for call in self.calls[:200])
        found = Counter(find_mask(self.signature.names, arrays) for arrays in calls)
        mask, count = found.most_common(1)[0]
        return mask if count >= 0.9 * sum(found.values()) else None

    def hashes(self, inputs: Sequence[Tensor]) -> list[int]:
        arrays = [structure.to_numpy(tensor) for tensor in inputs]
        batched = self.outputs.batched and is_batched(array.shape for array in arrays)
        return row_hashes(arrays, self.outputs.mask, batched)

    def holds_out(self, row: int) -> bool:
        """Whether the row with this hash belongs to the gate, and not to calibration."""
        return is_held_out(row)

    @property
    def is_rough(self) -> bool:
        """Whether the original itself computes in 16 bits."""
        return bool(self.signature.autocast or {"float16", "bfloat16"} & set(self.outputs.dtypes))

    @property
    def rows_apart(self) -> RowsApart | None:
        """None if a close call must go to the original whole."""
        return None

    def refresh(self) -> None:
        """Take in the calls that have come since, if any can."""

    def reference(self, call: Call) -> Sequence[Tensor]:
        """The original's outputs; none if it rejects the call."""
        if call.outputs:
            return call.outputs
        outputs: Sequence[Tensor] = ()
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            outputs = self.original(call.inputs)
        self._room -= sum(tensor.nbytes for tensor in outputs)
        if self._room > 0:
            call.outputs = outputs
        return outputs

    def answer(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Answer:
        return answer(inputs, outputs, self.outputs.batched, self.outputs.mask)

    def mix(self) -> dict[Shapes, float]:
        """The expected share of each shape."""
        return dict(Counter(call.shapes for call in self.calls))

    def on_device(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self.original.device) for tensor in inputs]
