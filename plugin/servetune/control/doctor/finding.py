"""The result of one check."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A `fault` stops serving or tuning. A `warning` costs speed or an optional feature."""

    subject: str
    level: Literal["ok", "warning", "fault"]
    found: str
    remedy: str = ""
