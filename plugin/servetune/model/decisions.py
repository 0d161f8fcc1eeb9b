"""Reading the decisions of a whole call from its outputs, quickly enough for every call."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from servetune.accuracy.decisions import close_lines, decided, narrowest
from servetune.accuracy.rules import Rule
from servetune.store.manifests import Outputs
from servetune.versions import zip_equal

_MOST_SCORES = 2**17  # in one output. Among that many decisions some are always close


class Seen(NamedTuple):
    margin: float
    """The least, in logits."""
    clearance: float
    """The least margin in units of the engine's error. Below 1, it is a close call."""
    outcomes: list[tuple[str, list[int]]]
    """By reading."""


def to_host(tensor: Tensor) -> Tensor:
    """From a GPU, the values are there only once the current stream has been synchronized."""
    if tensor.dtype is torch.bfloat16 or tensor.dtype is torch.float16:
        tensor = tensor.float()
    return tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor


class Decisions:
    """False if no output stands for a decision."""

    def __init__(self, outputs: Outputs, errors: Mapping[str, float] = {}) -> None:
        rules, mask, self._batched = outputs.rules, outputs.mask, outputs.batched
        self._rules = [
            (index, rule)
            for index, rule in enumerate(rules)
            if rule.picks_class or rule.picks_labels or rule.kind == "exact"
        ]
        self._mask = mask if any(rule.masked for _, rule in self._rules) else None
        self._errors, self._count = errors, len(rules)

    def __bool__(self) -> bool:
        return bool(self._rules)

    def suits(self, outputs: Sequence[Tensor]) -> bool:
        return len(outputs) == self._count

    def fetch(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor | None]:
        """What `read` needs. This reads no value, so it can be done while a GPU works."""
        wanted = [outputs[index] for index, _ in self._rules]
        mask = None if self._mask is None else to_host(inputs[self._mask])
        return [mask, *(to_host(t) if 0 < t.numel() <= _MOST_SCORES else None for t in wanted)]

    def read(self, fetched: Sequence[Tensor | None]) -> Seen:
        mask, least, clearance, outcomes = fetched[0], math.inf, math.inf, []
        for (_, rule), tensor in zip_equal(self._rules, fetched[1:]):
            if tensor is None:
                continue
            array = tensor.numpy(force=True)
            array = array if self._batched and array.ndim else array[None]
            if rule.kind == "exact":
                if array.dtype.kind != "f" and math.prod(array.shape[1:]) == 1:
                    outcomes.append((rule.name, array.ravel().tolist()))
                continue
            over_positions = rule.masked and array.ndim == 2
            if array.ndim != 2 or rule.masked:
                array = _lines(rule, array, mask)
            for reading, margin, found in narrowest(rule, array) if array.size else ():
                least = min(least, margin)
                if error := self._errors.get(reading):
                    clearance = min(clearance, margin / error)
                if not over_positions:
                    outcomes.append((reading, found))
        return Seen(least, clearance, outcomes)

    def close_rows(self, fetched: Sequence[Tensor | None]) -> list[int]:
        """Of a batch, those whose clearance is below 1."""
        mask, rows = fetched[0], set[int]()
        for rule, array in self._scores(fetched):
            numbers = np.arange(len(array)).reshape(-1, *[1] * (array.ndim - 1))
            owners = _lines(rule, np.broadcast_to(numbers, array.shape), mask).max(axis=1)
            close = close_lines(rule, _lines(rule, array, mask), self._errors)
            rows.update(map(int, owners[close]))
        return sorted(rows)

    def changes(
        self, inputs: Sequence[Tensor], original: Sequence[Tensor], other: Sequence[Tensor]
    ) -> dict[str, float]:
        """For each reading, the most that a margin differs between two answers to a batch."""
        before, after = self.fetch(inputs, original), self.fetch(inputs, other)
        if original[0].is_cuda:
            torch.cuda.current_stream(original[0].device).synchronize()
        return {
            found.reading: float(np.abs(found.errors).max(initial=0))
            for (rule, a), (_, b) in zip_equal(self._scores(before), self._scores(after))
            for found in decided(rule, _lines(rule, a, before[0]), _lines(rule, b, before[0]))
        }

    def explains(self, changes: Mapping[str, float]) -> bool:
        """Whether the engine's error may be all that has made these."""
        return all(change <= 2 * self._errors.get(name, 0) for name, change in changes.items())

    def _scores(self, fetched: Sequence[Tensor | None]) -> Iterator[tuple[Rule, np.ndarray]]:
        for (_, rule), tensor in zip_equal(self._rules, fetched[1:]):
            if tensor is not None and tensor.ndim and rule.kind != "exact":
                yield rule, tensor.numpy(force=True)


def _lines(rule: Rule, array: np.ndarray, mask: Tensor | None) -> np.ndarray:
    """A matrix with a line of scores for each real position."""
    if rule.masked and mask is not None and array.shape[:2] == mask.shape:
        real = mask.numpy() != 0
        array = np.where(real, array, -1e30) if array.ndim == 2 else array[real]
    elif rule.axis == 1:
        array = np.moveaxis(array, 1, -1)
    return array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
