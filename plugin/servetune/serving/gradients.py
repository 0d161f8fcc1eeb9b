"""Gradients through an engine's answer, for handlers that leave autograd on.

Most such handlers never use them, and should be tuned. One that does gets the original's: the
call is run again on the original when, and only when, they are asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from servetune.versions import zip_equal


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, replay: Callable[[], list[Tensor]], outputs: list[Tensor], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.replay, ctx.parameters = replay, parameters
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            pairs = [(o, g) for o, g in zip_equal(ctx.replay(), gradients) if o.requires_grad]
            found = torch.autograd.grad(
                [output for output, _ in pairs],
                ctx.parameters,
                [gradient for _, gradient in pairs],
                allow_unused=True,
                create_graph=higher_order,
            )
        return None, None, *found


def differentiable(
    outputs: list[Tensor], parameters: Sequence[Tensor], replay: Callable[[], list[Tensor]]
) -> list[Tensor]:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return list(_Deferred.apply(replay, outputs, *trained)) if trained else outputs
