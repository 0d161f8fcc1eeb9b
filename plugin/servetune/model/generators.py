"""Which modules generate in a way that can be tuned."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from servetune.model.compiled import COMPILED_CALL
from servetune.model.decoding import DecodingStep
from servetune.model.discovery import device_of
from servetune.model.stacked_step import StackedStep

SUFFIX, ENCODER = ".generate", ".generate.encoder"
"""What the paths of a step and of an encoder add to their model's."""

_MOST_WEIGHTS = 10**9
_STEPS = {"cpu": DecodingStep, "cuda": StackedStep}


def decoding_steps(modules: Mapping[str, nn.Module]) -> dict[str, DecodingStep]:
    """By their own paths, for those of the modules whose steps can be tuned."""
    return {
        path + SUFFIX: _STEPS[device_of([module]).type](module)
        for path, module in modules.items()
        if _generates(module)
    }


def encoders(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Likewise, what `generate` runs once before the steps."""
    generating: dict[str, Any] = {path: one for path, one in modules.items() if _generates(one)}
    return {
        path + ENCODER: model.get_encoder()
        for path, model in generating.items()
        if model.config.is_encoder_decoder
    }


def steps_of(path: str) -> str:
    """For an encoder's path, that of the steps which follow it. Any other is its own."""
    return path.removesuffix(ENCODER) + SUFFIX if path.endswith(ENCODER) else path


def _generates(module: nn.Module) -> bool:
    """Only the library's own classes are known to keep all their state in the cache."""
    if not type(module).__module__.startswith("transformers.") or not hasattr(module, "generate"):
        return False
    if not hasattr(sys.modules.get("transformers.cache_utils"), "DynamicLayer"):
        return False
    plain = not {"forward", COMPILED_CALL} & vars(module).keys()
    return plain and sum(weight.numel() for weight in module.parameters()) <= _MOST_WEIGHTS
