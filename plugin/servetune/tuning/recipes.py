"""Which candidates to try, and in what order. Pure functions."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from servetune.backends import ONNXRUNTIME

_FP8_CAPABILITY = (8, 9)
_BF16_CAPABILITY = (8, 0)


class Recipe(NamedTuple):
    label: str
    precision: str
    calibrated: bool = False
    unless: tuple[str, ...] = ()
    """Not worth trying once a candidate of one of these precisions has passed."""
    impossible: str | None = None
    keep_float: tuple[str, ...] = ()
    by_modelopt: bool = False
    fused: bool = False
    levelled: Literal["balanced", "smoothed"] | None = None
    """How channels of uneven size are levelled before they are quantized."""
    blocks: bool = False
    """Each stretch of a line has a scale of its own."""

    @property
    def quantized(self) -> bool:
        return self.precision in ("int8", "fp8")

    @property
    def dynamic(self) -> bool:
        """Whether it finds its scales anew on each call."""
        return self.quantized and not (self.calibrated or self.by_modelopt)


def recipes(
    backend: str,
    wanted: Sequence[str] | None,
    operators: Collection[str],
    capability: tuple[int, int] = (0, 0),
) -> list[Recipe]:
    """The one most likely to win, or quickest to pass, comes first.

    `operators` are the types of the graph's nodes that have weights, one for each node.
    """
    if backend == ONNXRUNTIME:
        dynamic = Recipe("int8-dynamic", "int8")
        static = Recipe("int8-static", "int8", calibrated=True)
        plain = Recipe("fp32", "fp32")
        convolutional = 2 * sum(kind == "Conv" for kind in operators) > len(operators)
        balanced = Recipe("int8-balanced", "int8", calibrated=True, levelled="balanced")
        smoothed = Recipe("int8-smoothed", "int8", levelled="smoothed")
        blocks = smoothed._replace(label="int8-blocks", blocks=True, unless=("int8",))
        found = [smoothed, plain, dynamic, static, blocks]
        if convolutional:
            found = [plain, balanced, static._replace(unless=("int8",))]
        lacking = dict.fromkeys(("fp16", "bf16", "fp8"), "it needs an NVIDIA GPU")
    else:
        found = [
            Recipe("fp16", "fp16"),
            Recipe("bf16", "bf16", unless=() if wanted else ("fp16",)),
            Recipe("fp32", "fp32", unless=() if wanted else ("fp16", "bf16")),
            Recipe("fp8", "fp8", calibrated=True),
            Recipe("int8", "int8", calibrated=True),
            *(Recipe(f"{p}-modelopt", p, unless=(p,), by_modelopt=True) for p in ("fp8", "int8")),
        ]
        needs = {"fp8": _FP8_CAPABILITY, "bf16": _BF16_CAPABILITY}
        lacking = {
            precision: f"it needs a GPU of compute capability {least[0]}.{least[1]}"
            for precision, least in needs.items()
            if capability < least
        }
    possible = [
        r for r in found if r.precision not in lacking and r.precision in (wanted or [r.precision])
    ]
    return possible + [Recipe(p, p, impossible=lacking[p]) for p in wanted or () if p in lacking]


def with_float_layers(recipe: Recipe, ranked: Sequence[str]) -> list[Recipe]:
    """The recipe with more and more of the most sensitive nodes left in float."""
    counts = sorted({max(1, round(share * len(ranked))) for share in (0.1, 0.25, 0.5)})
    return [
        recipe._replace(label=f"{recipe.label}-keep{count}", keep_float=tuple(ranked[:count]))
        for count in counts
        if count < len(ranked)
    ]
