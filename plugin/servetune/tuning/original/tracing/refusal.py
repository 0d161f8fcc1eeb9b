"""A refusal that the newer exporter might not have made."""

from __future__ import annotations

from servetune.errors import NAME_A_PART, Untunable
from servetune.versions import TRY_NEWER_TORCH, traces


class Untraceable(Untunable):
    def __init__(self, what: str, where: str = "", remedy: str = NAME_A_PART) -> None:
        remedy = f"{remedy} {TRY_NEWER_TORCH}" if traces() else remedy
        super().__init__(what, remedy, "export", where)
