"""A module after `module.compile()`, whose compiled call would pass an interceptor by."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from servetune.errors import Untunable

COMPILED_CALL = "_compiled_call_impl"


def served_forward(module: nn.Module) -> Callable[..., Any]:
    """Its `forward`, compiled with the same options if its whole call is. Raises Untunable."""
    call = vars(module).get(COMPILED_CALL)
    if call is None or call == module._call_impl:  # as under TORCHDYNAMO_DISABLE
        return module.forward
    from torch._dynamo.eval_frame import _TorchDynamoContext

    # Only the wrapper knows the backend and the options.
    for cell in getattr(call, "__closure__", None) or ():
        if isinstance(compiler := cell.cell_contents, _TorchDynamoContext):
            forward: Callable[..., Any] = compiler(module.forward)
            return forward
    raise Untunable(
        "The module is compiled in place, in a way that hides its calls.",
        "Write model = torch.compile(model) instead of model.compile().",
    )
