"""What a module says that its scores are for."""

from __future__ import annotations

from torch import nn

from servetune.accuracy.rules import Squash

_PROBLEMS: dict[object, Squash] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}
_ALWAYS_SOFTMAX = (
    "ForCTC",
    "ForCausalLM",
    "ForMaskedLM",
    "ForMultipleChoice",
    "ForTokenClassification",
    "LMHeadModel",
)


def squash_of(module: nn.Module) -> Squash | None:
    """Only transformers' own classes tell: a subclass may have been trained with another loss."""
    kind = type(module)
    if problem := _PROBLEMS.get(str(getattr(vars(module).get("config"), "problem_type", None))):
        return problem
    theirs = kind.__module__.startswith("transformers.")
    return "softmax" if theirs and kind.__name__.endswith(_ALWAYS_SOFTMAX) else None
