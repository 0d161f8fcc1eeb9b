"""The order in which builders get a device. It decides who tries the lock, which alone excludes."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from servetune.data import Data
from servetune.machine import Process
from servetune.store.blobs import private_folder


class _Ticket(Data):
    process: Process
    model: str


class Queue:
    """A builder keeps its ticket while it has the device."""

    def __init__(self, folder: Path, model: str) -> None:
        self._folder, self._model = folder, model
        self._ticket: Path | None = None

    def join(self) -> None:
        self.leave()
        self._ticket = private_folder(self._folder) / f"{time.time_ns():020}-{os.getpid()}"
        ticket = _Ticket(process=Process.current(), model=self._model)
        self._ticket.write_text(ticket.model_dump_json())

    def ahead(self) -> list[str]:
        """The models whose builders came earlier, but for those in containers of their own."""
        models = []
        for path in sorted(self._folder.glob("*")):
            if self._ticket is None or path >= self._ticket:
                break
            with contextlib.suppress(OSError, ValueError):
                ticket = _Ticket.model_validate_json(path.read_bytes())
                if alive := ticket.process.alive():
                    models.append(ticket.model)
                elif alive is not None:
                    path.unlink()
        return models

    def leave(self) -> None:
        if ticket := self._ticket:
            self._ticket = None
            ticket.unlink(missing_ok=True)
