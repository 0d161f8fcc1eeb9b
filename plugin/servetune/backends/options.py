"""The options that a user of the library may give a build."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from servetune.errors import ServeTuneError


@dataclass(frozen=True)
class BuildOptions:
    """How TensorRT builds. What is left out is left to the library."""

    workspace: int | None = None
    """The most scratch memory that a layer may use, in bytes."""
    optimization_level: int | None = None
    """From 0, the quickest build, to 5, the widest search."""
    hardware_compatibility: str | None = None
    """`none`, `ampere_plus` or `same_compute_capability`."""
    tf32: bool | None = None
    """Whether FP32 products may round their inputs to TF32. TensorRT's default is yes."""
    timing_cache: Path | None = None
    """A file of kernel timings, read before the build and written after it."""
    architectures: Sequence[str] = ()
    """The GPUs to build for, such as `sm89` or `8.9`. Only TensorRT-RTX can be told."""

    def __post_init__(self) -> None:
        names = self.architectures
        names = re.findall(r"[^,\s]+", names) if isinstance(names, str) else names
        object.__setattr__(self, "architectures", tuple(dict.fromkeys(map(_architecture, names))))
        if self.timing_cache:
            object.__setattr__(self, "timing_cache", Path(self.timing_cache))
        if self.optimization_level not in (None, *range(6)):
            raise ServeTuneError(
                f"The optimization level is {self.optimization_level!r}. Give one from 0 to 5."
            )
        if self.workspace is not None and self.workspace < 0:
            raise ServeTuneError(f"The workspace is {self.workspace}. Give a number of bytes.")


def _architecture(name: object) -> str:
    text = re.sub(r"[_.\s]", "", str(name)).upper()
    return f"SM{text}" if text.isdecimal() else text
