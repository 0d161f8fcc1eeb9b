"""What `try` is doing, on standard error: a line a step, and a live one on a terminal."""

from __future__ import annotations

import time

from rich.text import Text
from typing_extensions import Self

from servetune.control.terminal import new_console, say

_QUIET = 20  # seconds between counts, where they cannot be overwritten


class Progress:
    def __init__(self) -> None:
        self._console = new_console(stderr=True)
        self._live = self._console.status("")
        self._started = self._said = time.monotonic()
        self._detail = ""

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def step(self, what: str) -> None:
        self._said = time.monotonic()
        minutes, seconds = divmod(round(self._said - self._started), 60)
        say(self._console, f"{minutes:2}:{seconds:02}  {what}", hanging=9)
        self._live.update("")

    def detail(self, what: str) -> None:
        if what != self._detail:
            self._detail = what
            self.step(f"  {what}")

    def count(self, done: int, total: int) -> None:
        said = f"{done:,} of {total:,} requests"
        if self._console.is_terminal:
            self._live.update(Text(said))
        elif time.monotonic() - self._said > _QUIET:
            self.step(f"  {said}")
