"""The module as a function of tensors, for an engine that is a copy of it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from servetune.backends.interface import Callee
from servetune.backends.runner import OTHER_RESULT, Declined
from servetune.errors import ServeTuneError
from servetune.model import structure
from servetune.model.discovery import unwrapped
from servetune.model.watch import Watch
from servetune.store.manifests import Route

_READINGS = 10
_PAUSE = 0.1


def callee_of(route: Route, root: nn.Module, device: torch.device, watch: Watch | None) -> Callee:
    """With a `watch`, requests may be changing the module meanwhile."""
    signature = route.signature
    arguments = structure.revive(signature.arguments, device)
    results = [getattr(torch, name) for name in route.outputs.dtypes]

    def read(function: Callable[[nn.Module], nn.Module]) -> nn.Module:
        for _ in range(_READINGS):
            before = watch and watch.epoch
            if not (watch and watch.check()):
                made = function(unwrapped(root))
                if not watch or (watch.epoch == before and not watch.check()):
                    return made
            time.sleep(_PAUSE)
        raise ServeTuneError("the module was never as it was loaded for long enough to copy it.")

    def call(module: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = structure.build(arguments, iter(inputs))
        outputs: list[Tensor] = []
        if not is_usual(structure.flatten(module.forward(*args, **kwargs), outputs)):
            raise Declined(OTHER_RESULT)
        return outputs

    @functools.lru_cache(8)
    def is_usual(result: structure.Node) -> bool:
        """But for its precision. A flag or a count in it may depend on the inputs."""
        ranks = [leaf[2] for _, leaf in structure.leaves(result) if leaf[0] == structure.TENSOR]
        if structure.opaque(result) or len(ranks) != len(results):
            return False
        tensors = (torch.empty([0] * rank, dtype=dtype) for rank, dtype in zip(ranks, results))
        widened = structure.flatten(structure.build(result, tensors), [])
        return structure.structure_id(widened) == route.outputs.structure

    dtypes = [*structure.dtypes(signature.arguments), *results]
    autocast = getattr(torch, signature.autocast) if signature.autocast else None
    return Callee(read, call, signature.names, output_names(route), dtypes, autocast)


def output_names(route: Route) -> list[str]:
    """As its engine has them."""
    return distinct_outputs([rule.name for rule in route.outputs.rules], route.signature.names)


def distinct_outputs(outputs: Sequence[str], inputs: Sequence[str]) -> list[str]:
    """Output names that no input has: in ONNX they share one namespace."""
    return [f"output.{name}" if name in inputs else name for name in outputs]
