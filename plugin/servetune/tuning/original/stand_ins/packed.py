"""Packed sequences in a trace, kept as a padded tensor and its lengths.

By itself the exporter ignores `padding_value` and `total_length`, unpacks to the length of the
input and not of the longest sequence, and answers for lengths that torch rejects.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from servetune.tuning.original.tracing.readings import place
from servetune.tuning.original.tracing.refusal import Untraceable

_NATIVE: Any = torch._VF


class _Contents:
    """Both the `data` and the `batch_sizes` of a packed sequence. Time is the first axis."""

    device = torch.device("cpu")

    def __init__(self, padded: Tensor, lengths: Tensor) -> None:
        self.padded, self.lengths = padded, lengths

    def size(self, dim: int) -> int:
        """Only for `pad_packed_sequence`, which passes it on if it has no `total_length`."""
        return 0 if sys._getframe(1).f_code is rnn.pad_packed_sequence.__code__ else _refuse()

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        _refuse()

    def __getattr__(self, *_: object) -> NoReturn:
        _refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __getattr__
    __getitem__ = __iter__ = __len__ = __matmul__ = __neg__ = __getattr__


def _refuse() -> NoReturn:
    what = "The module reads the inside of a packed sequence, which an export does not have."
    raise Untraceable(what, place(), "Do that before packing it, or after pad_packed_sequence.")


def with_packing(
    function: Callable[..., tuple[Tensor, ...]],
) -> Callable[..., tuple[Tensor, ...]]:
    """For a trace. Where torch would reject the lengths, an output is not finite."""

    def guarded(*inputs: Tensor) -> tuple[Tensor, ...]:
        with _packing() as checks:
            outputs = list(function(*inputs))
        if checks:
            index = next((i for i, t in enumerate(outputs) if t.is_floating_point()), None)
            if index is None:
                what = "The module packs sequences, and has no float output to flag bad lengths in."
                raise Untraceable(what, remedy="Have it return its scores too.")
            for valid in checks:
                outputs[index] = outputs[index] / valid.to(outputs[index])
        return tuple(outputs)

    return guarded


@contextlib.contextmanager
def _packing() -> Iterator[list[Tensor]]:
    checks: list[Tensor] = []

    def pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[_Contents, _Contents]:
        padded = padded.transpose(0, 1) if batch_first else padded
        safe = lengths.clamp(min=1).clamp(max=padded.size(0))
        descends = (lengths - torch.cat([lengths[1:], lengths[-1:]])).min() >= 0
        checks.append(descends & ((safe - lengths).abs().max() == 0))
        return (contents := _Contents(padded, safe)), contents

    def unpack(
        contents: _Contents, _: object, batch_first: bool, value: float, total: Any
    ) -> tuple[Tensor, Tensor]:
        padded, lengths = contents.padded, contents.lengths
        if isinstance(total, int) and not total:
            total = lengths.max()
        else:
            checks.append(lengths.max() <= total)
        steps = torch.arange(total, device=padded.device)
        padded = padded.index_select(0, steps.clamp(max=padded.size(0) - 1))
        beyond = steps[:, None] >= lengths.to(padded.device)
        padded = padded.masked_fill(beyond[(..., *[None] * (padded.ndim - 2))], value)
        return padded.transpose(0, 1) if batch_first else padded, lengths

    native = SimpleNamespace(_pack_padded_sequence=pack, _pad_packed_sequence=unpack)
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(rnn, "_VF", native))
        for kind in (nn.RNN, nn.GRU, nn.LSTM):
            stack.enter_context(patch.object(kind, "forward", _recurring(kind.forward)))
        yield checks


def _recurring(usual: Callable[..., Any]) -> Callable[..., Any]:
    def forward(layer: Any, input: Any, hx: Any = None) -> Any:
        if not isinstance(input, rnn.PackedSequence):
            return usual(layer, input, hx)
        contents: Any = input.data
        padded, lengths, has_cell = contents.padded, contents.lengths, layer.mode == "LSTM"
        if hx is None:
            count = layer.num_layers * (1 + layer.bidirectional)
            zeros = padded.new_zeros(count, padded.size(1), layer.hidden_size)
            hx = (zeros, zeros) if has_cell else zeros
        else:
            hx = layer.permute_hidden(hx, input.sorted_indices)
        layer._update_flat_weights()
        how = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
        # The exporter makes one operator of these three.
        data, sizes = _NATIVE._pack_padded_sequence(padded, lengths, False)
        run = getattr(_NATIVE, layer.mode.lower())
        data, *state = run(data, sizes, hx, layer._flat_weights, *how)
        padded, _ = _NATIVE._pad_packed_sequence(data, sizes, False, 0.0, padded.size(0))
        contents = _Contents(padded, lengths)
        last = layer.permute_hidden(tuple(state) if has_cell else state[0], input.unsorted_indices)
        return input._replace(data=contents, batch_sizes=contents), last

    return forward
