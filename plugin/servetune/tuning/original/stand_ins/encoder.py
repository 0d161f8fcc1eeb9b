"""`nn.TransformerEncoder` as it answers in inference, where it drops trailing padding.

An export takes its other path, which computes something for those positions.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from servetune.tuning.original.module import Original

_FORWARD = nn.TransformerEncoder.forward


@contextlib.contextmanager
def dropping_padding(original: Original) -> Iterator[None]:
    layers = () if original.signature.autocast else original.module.modules()
    dropping = {id(m) for m in layers if isinstance(m, nn.TransformerEncoder) and _drops(m)}

    def forward(
        encoder: nn.TransformerEncoder,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        with patch("torch.backends.mha.get_fastpath_enabled", lambda: False):
            output = _FORWARD(encoder, src, mask, src_key_padding_mask, is_causal)
        drops = id(encoder) in dropping and mask is None and src.ndim == 3
        if src_key_padding_mask is None or not drops:
            return output
        padding = src_key_padding_mask.bool()
        seen = padding.int().cumsum(1) > 0
        trails = (seen & ~padding).int().sum() == 0
        blank = output.new_zeros(output.shape[-1])
        blank = blank if encoder.norm is None else encoder.norm(blank)
        return torch.where((padding & trails)[..., None], blank, output)

    with contextlib.ExitStack() as stack:
        if dropping:
            stack.enter_context(patch.object(nn.TransformerEncoder, "forward", forward))
        yield


def _drops(encoder: Any) -> bool:
    """By trial, since it depends on a dozen of its settings and on the release of torch."""
    if not getattr(encoder, "use_nested_tensor", False):
        return False
    weight = encoder.layers[0].self_attn.in_proj_weight
    padding = torch.tensor([[False, True]], device=weight.device)
    with patch("torch._nested_tensor_from_mask", side_effect=StopIteration):
        try:
            _FORWARD(encoder, weight.new_zeros(1, 2, weight.shape[1]), None, padding)
        except StopIteration:
            return True
    return False
