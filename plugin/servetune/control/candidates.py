"""A candidate in the words that the status, the report and `try` all use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rich.console import Console

from servetune.control.terminal import plain_table, say

FIGURES = {
    "same_sequences": ("higher", "{:.0%} same outputs"),
    "estimated_loss_points": ("lower", "loses {:.2f} points"),
    "cosine": ("higher", "cosine {:.4f}"),
    "error": ("lower", "error {:.2g}"),
    "equal": ("higher", "{:.1%} equal"),
    "metric": ("lower", "metric {:.3g}"),
}
"""Which way is better, and the wording. The one that says most about the answers comes first."""


class Shown(NamedTuple):
    label: str
    result: str
    speed: str
    """Against its rival in one race: figures of different races cannot be compared."""
    accuracy: str
    reason: str


def shown(candidate: Mapping[str, Any]) -> Shown:
    result = candidate["verdict"]
    if candidate["published"]:
        result = "published"
    elif result == "refuse":
        result = "inaccurate"
    elif candidate["too_slow"] or result == "pass":
        result = "too slow"
    times = candidate["over_rival"] or candidate["speedup"]
    speed = f"{times:.2f}x {candidate['rival'] or 'original'}" if times else ""
    accuracy = _accuracy(candidate["figures"])
    return Shown(candidate["label"], result, speed, accuracy, candidate["reason"])


def _accuracy(figures: Mapping[str, float | None]) -> str:
    """The main figure, of the worst output."""
    for figure, (better, wording) in FIGURES.items():
        of_outputs = (v for name, v in figures.items() if name.rpartition(".")[2] == figure)
        if values := [value for value in of_outputs if value is not None]:
            return wording.format((max if better == "lower" else min)(values))
    return ""


def print_candidates(console: Console, candidates: Iterable[Mapping[str, Any]]) -> None:
    """The reasons follow the table, which then fits 80 columns."""
    rows = list(map(shown, candidates))
    if not rows:
        return
    table = plain_table("Candidate", "Result", "Module call", "Accuracy")
    for row in rows:
        table.add_row(*row[:-1])
    console.print()
    console.print(table)
    if losers := [row for row in rows if row.result != "published"]:
        console.print()
        for row in losers:
            say(console, f"{row.label}: {row.reason}", hanging=2)
