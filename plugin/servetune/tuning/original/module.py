"""The user's module as a function of tensors, and the proof that it is one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from servetune.errors import NAME_A_PART, Untunable
from servetune.model import structure
from servetune.model.compiled import served_forward
from servetune.model.discovery import unwrapped
from servetune.model.watch import Watch
from servetune.traffic.signature import Signature
from servetune.versions import zip_equal

RANDOM = "The module draws random numbers.", "If that is dropout, call eval()."
USE_FLOAT32 = "Convert the module and its inputs with .float()."


class Original:
    def __init__(self, module: nn.Module, signature: Signature, device: torch.device) -> None:
        self.signature, self.device = signature, device
        self.module = unwrapped(module)
        self._served = served_forward(module)
        self._watch = Watch(module)
        self.arguments = structure.revive(signature.arguments, device)
        self.result: structure.Node | None = None
        self.draws = False
        """Whether it draws random numbers. Only its graph can tell whether it uses them."""

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Its outputs on the CPU. Raises whatever the module raises."""
        outputs: list[Tensor] = []
        result = self._call(self.module.forward, self._arguments(inputs))
        node = structure.flatten(result, outputs)
        if self.result not in (None, node):
            what = f"What {self.signature} returns differs in more than its tensors."
            raise Untunable(what, "Have it return the same containers and constants each time.")
        self.result = node
        return [tensor.detach().to("cpu", copy=True) for tensor in outputs]

    def as_served(self, inputs: Sequence[Tensor]) -> None:
        """Do what a worker does without an engine, `torch.compile` included."""
        self._call(self._served, structure.build(self.arguments, iter(inputs)))

    def through(self, forward: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        """Call something else as the module would be called."""
        self._call(forward, self._arguments(inputs))

    def _arguments(self, inputs: Sequence[Tensor]) -> Any:
        return structure.build(self.arguments, (t.to(self.device, copy=True) for t in inputs))

    def _call(self, forward: Callable[..., Any], arguments: Any) -> Any:
        dtype = getattr(torch, self.signature.autocast) if self.signature.autocast else None
        with torch.no_grad(), torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            return forward(*arguments[0], **arguments[1])

    def prove_pure(self, calls: Sequence[Sequence[Tensor]]) -> None:
        """Raises Untunable if the module does anything that an export would freeze or lose."""
        first = self(calls[0])
        state, random_state = _state(self.module), self._random_state()
        for inputs in calls:
            args, kwargs = arguments = self._arguments(inputs)
            self._call(self.module.forward, arguments)
            after: list[Tensor] = []
            same = structure.flatten_call(args, kwargs, after) == self.arguments
            if not same or not all(a.cpu().equal(b) for a, b in zip_equal(after, inputs)):
                what = "The module changes its arguments in place; an engine would not."
                raise Untunable(what, "Have it clone them first.")
        again = self(calls[0])
        if reason := self._watch.inspect(whole=True):
            raise Untunable(f"{reason[0].upper()}{reason[1:]}.", "Have it stay as it is loaded.")
        self.draws = not self._random_state().equal(random_state)
        after_state = _state(self.module)
        changed = [
            key for key, (_, mark) in after_state.items() if state.get(key, (0, 0))[1] != mark
        ]
        if changed:
            raise Untunable(f"The module keeps state between calls, in {changed[0]}.", NAME_A_PART)
        if not reproduces(first, again):
            varies = "The module gives different answers to the same call.", NAME_A_PART
            raise Untunable(*(RANDOM if self.draws else varies))
        if self.result is None or structure.opaque(self.result) or not first:
            raise Untunable("The module returns something that an engine cannot make.", NAME_A_PART)
        nodes = [node for _, node in structure.leaves(self.result) if node[0] == structure.TENSOR]
        if any(node[3] != self.device for node in nodes):
            what = "The module returns tensors on another device than its own."
            raise Untunable(what, "Move them in the handler instead.")

    def _random_state(self) -> Tensor:
        on_gpu = [torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])

    def unusual_dtype(self) -> str | None:
        """That of its weights, if it is a float that engines on the CPU have few kernels for."""
        dtypes = {weight.dtype for weight in self.module.parameters() if weight.is_floating_point()}
        return min(map(structure.dtype_name, dtypes - {torch.float32}), default=None)

    def class_counts(self) -> set[int]:
        """The widths of the layers that are named like classifiers."""
        words = {"classifier", "fc", "head", "heads", "logits", "score"}
        return {
            parameter.shape[0]
            for name, parameter in self.module.named_parameters()
            if parameter.ndim >= 2 and name.split(".")[0] in words
        }


def reproduces(expected: Sequence[Tensor], found: Sequence[Tensor]) -> bool:
    """Equal but for the rounding that other thread counts and kernels bring."""
    if [(t.shape, t.dtype) for t in expected] != [(t.shape, t.dtype) for t in found]:
        return False
    for a, b in zip_equal(expected, found):
        if not a.is_floating_point():
            if a.numel() and (a != b).float().mean() > 0.01:
                return False
            continue
        slack = 5e-3 if a.element_size() > 2 else 5e-2
        a, b = (t.double().nan_to_num(0.0, 0.0, 0.0) for t in (a, b))
        if (a - b).norm() > slack * a.norm() + 1e-6:
            return False
    return True


def _state(module: nn.Module) -> dict[str, tuple[object, object]]:
    """A mark for every attribute, beside the value, which is held so that its id is not reused."""

    def mark(value: object, depth: int) -> object:
        if value is None or isinstance(value, (bool, int, float, str)):
            return repr(value)
        if isinstance(value, Tensor):
            return id(value), None if value.is_inference() else value._version
        if depth and isinstance(value, (dict, list, set, tuple)):
            items = value.values() if isinstance(value, dict) else value
            return len(value), [mark(item, depth - 1) for item in list(items)[:64]]
        return id(value), len(value) if isinstance(value, deque) else None

    return {
        f"{path}.{name}".lstrip("."): (value, mark(value, 2))
        for path, part in module.named_modules()
        if not isinstance(part, nn.RNNBase)  # it renews its list of weights on every call
        for name, value in vars(part).items()
        if not (name == "weight" and part._forward_pre_hooks)  # weight_norm computes it afresh
    }
