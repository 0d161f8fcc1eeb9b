"""Which modules generate in a way that can be tuned."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from torch import nn

from servetune.model.compiled import COMPILED_CALL
from servetune.model.decoding import DecodingStep
from servetune.model.discovery import device_of
from servetune.model.stacked_step import StackedStep

SUFFIX = ".generate"

_MOST_WEIGHTS = 10**9
_STEPS = {"cpu": DecodingStep, "cuda": StackedStep}


def decoding_steps(modules: Mapping[str, nn.Module]) -> dict[str, DecodingStep]:
    """By their own paths, for those of the modules whose steps can be tuned."""
    return {
        path + SUFFIX: _STEPS[device_of([module]).type](module)
        for path, module in modules.items()
        if _generates(module)
    }


def _generates(module: nn.Module) -> bool:
    """Only the library's own classes are known to keep all their state in the cache."""
    if not type(module).__module__.startswith("transformers.") or not hasattr(module, "generate"):
        return False
    if not hasattr(sys.modules.get("transformers.cache_utils"), "DynamicLayer"):
        return False
    plain = not {"forward", COMPILED_CALL} & vars(module).keys()
    return plain and sum(weight.numel() for weight in module.parameters()) <= _MOST_WEIGHTS
