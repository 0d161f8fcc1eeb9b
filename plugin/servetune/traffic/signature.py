"""What must be the same for two calls to share an engine."""

from __future__ import annotations

import json
from typing import Any

from servetune.data import Data, digest

_MOST_SHOWN = 8


class Signature(Data):
    """A module's argument structure, dtypes, ranks, non-tensor values and autocast state."""

    module: str
    arguments: Any
    """The structure of (args, kwargs), from `model.structure.describe`."""
    names: tuple[str, ...]
    """The ONNX name of each tensor, in the order of the structure."""
    autocast: str | None = None

    @property
    def id(self) -> str:
        return digest(self.module, json.dumps(self.arguments), self.names, self.autocast)

    def __str__(self) -> str:
        names = self.names
        if len(names) > _MOST_SHOWN:  # as with a cache, which has two for each layer
            names = tuple(dict.fromkeys(name.partition(".")[0] for name in names))
        return f"{self.module}({', '.join(names)})"
