"""What a backend is given, and what it must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from servetune.errors import Refusal, Untunable


class Backend(ABC):
    """Importing one must be cheap, and must work where its library is not installed."""

    name: str
    engine_file: str

    @abstractmethod
    def release(self) -> str:
        """All that must be the same to load its engines. Raises Untunable if it cannot run."""

    def unavailable(self) -> Refusal | None:
        """Why it cannot be used here, and what to install."""
        try:
            self.release()
        except Untunable as error:
            return error.refusal
        return None

    @abstractmethod
    def load(self, engine: Path, device: str, threads: int) -> Any:
        """The bare engine, with no guards: a `CpuEngine` or a `CudaEngine`."""
