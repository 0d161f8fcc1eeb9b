"""A decoding step for a GPU, where each tensor costs a launch and each shape a CUDA graph.

Its caches are one tensor each. Where the model allows it, they are padded to a power of two.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from servetune.model.decoding import DecodingStep, Fit, Pairs, agrees

_LEAST_ROOM = 16
_LOUD = 8.0  # as padding, it would draw attention that is not masked


class StackedStep(DecodingStep):
    def forward(  # type: ignore[override]
        self,
        tokens: Tensor,
        past: Tensor,
        layers: int,
        past_mask: Tensor | None = None,
        positions: Tensor | None = None,
        encoded: Tensor | None = None,
        encoder_mask: Tensor | None = None,
        cross: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """A cache has all layers' keys and values along its axis of heads.

        The masks have an axis more, so that a builder does not pad or pack by them again.
        """
        own, theirs = (None if mask is None else mask[:, 0] for mask in (past_mask, encoder_mask))
        pairs = () if cross is None else _unstacked(cross, layers)
        return super().forward(
            tokens, _unstacked(past, layers), own, positions, encoded, theirs, pairs
        )

    def fit_for(self, call: Mapping[str, Any]) -> Fit:
        """With the padding that changes nothing: some models count the cache, or ignore a mask.

        The trial's cache is short, so that no position can lie past the end of a table.
        """
        short = {name: value for name, value in call.items() if name != "past_mask"}
        short["past"] = [[tensor[:, :, -2:] for tensor in pair] for pair in call["past"]]
        expected = self(**_stacked(short))

        def is_harmless(cache: str) -> bool:
            try:
                return agrees(self(**_stacked(short, (cache,), _LOUD)), expected)
            except (RuntimeError, ValueError):
                return False

        padded = [cache for cache in ("past", "cross") if cache in call and is_harmless(cache)]
        return functools.partial(_stacked, padded=tuple(padded))

    def _extended(self, call: Mapping[str, Any], gained: Tensor, length: int) -> Pairs:
        return _unstacked(_grown(call["past"][:, :, -length:], gained), call["layers"])

    def following(self, call: Mapping[str, Any], gained: Tensor, tokens: Tensor) -> dict[str, Any]:
        mask = call.get("past_mask")
        spare = int(mask is not None and not mask[..., 0].any())
        after = {**call, "tokens": tokens, "past": _grown(call["past"][:, :, spare:], gained)}
        if mask is not None:
            after["past_mask"] = pad(mask, (-spare, 1), value=1)
        if "positions" in call:
            after["positions"] = call["positions"] + 1
        return after


def _stacked(
    call: Mapping[str, Any], padded: tuple[str, ...] = (), filler: float = 0.0
) -> dict[str, Any]:
    """The past is padded in front, which keeps its distances to the new token."""
    found = {**call, "layers": len(call["past"])}
    for cache, name in (("past", "past_mask"), ("cross", "encoder_mask")):
        if cache not in call:
            continue
        stack, mask = torch.cat([t for pair in call[cache] for t in pair], 1), call.get(name)
        if cache in padded:
            length = stack.shape[2]
            more = max(_LEAST_ROOM, 1 << length.bit_length()) - length
            ends = (more, 0) if cache == "past" else (0, more)
            stack = pad(stack, (0, 0, *ends), value=filler)
            mask = pad(call["tokens"].new_ones(len(stack), length) if mask is None else mask, ends)
            if cache == "cross":
                found["encoded"] = pad(call["encoded"], (0, 0, *ends), value=filler)
        found[cache] = stack
        if mask is not None:
            found[name] = mask[:, None]
    return found


def _unstacked(stack: Tensor, layers: int) -> Pairs:
    tensors = stack.chunk(2 * layers, 1)
    return list(zip(tensors[::2], tensors[1::2]))


def _grown(stack: Tensor, gained: Tensor) -> Tensor:
    return torch.cat([stack, gained.reshape(len(stack), -1, 1, stack.shape[3])], 2)
