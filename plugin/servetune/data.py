"""The base of every value that is written to the store."""

from __future__ import annotations

import hashlib
from typing import Any

from pydantic import BaseModel, ConfigDict
from typing_extensions import Self


class Data(BaseModel):
    """Frozen, checked on read, and JSON on disk."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return self.model_copy(update=changes)


def digest(*parts: object, length: int = 12) -> str:
    """A short id for plain values, the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:length]
