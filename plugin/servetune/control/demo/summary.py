"""The demo's closing tables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from servetune.hosts.torchserve.client import Reply
from servetune.store.manifests import ORIGINAL

_ENGINE_HEADER = "X-ServeTune-Engine"


def print_candidates(console: Console, status: Mapping[str, Any]) -> None:
    table = Table("Build", "Candidate", "Verdict", "Speed-up", "Rows", "Reason", box=box.SIMPLE)
    for number, build in enumerate(status.get("builds", ()), 1):
        for candidate in build["candidates"]:
            table.add_row(
                str(number),
                candidate["label"],
                candidate["verdict"],
                f"{candidate['speedup']:.1f}x" if candidate["speedup"] else "",
                f"{candidate['rows']:,}" if candidate["rows"] else "",
                candidate["reason"],
            )
    if table.rows:
        console.print(table)
    console.print(status.get("why", "The worker has not reported."))
    if figures := (status.get("engine") or {}).get("figures"):
        table = Table("The gate's figure", "Serving engine", box=box.SIMPLE)
        for name, value in figures.items():
            table.add_row(name, "" if value is None else f"{value:.4g}")
        console.print(table)


def print_comparison(
    console: Console,
    before: Sequence[Reply],
    after: Sequence[Reply],
    truth: Sequence[str | None] | None,
) -> None:
    """Compare the replies to the same texts, leaving out those that failed on either side."""
    rows = [at for at in range(len(before)) if before[at].status == after[at].status == 200]
    if not rows:
        return
    sides = before, after
    table = Table("Through TorchServe", "Before", "After", "", box=box.SIMPLE)
    for name, rank in (("Median", 50), ("95th percentile", 95)):
        old, new = (np.percentile([1000 * side[at].seconds for at in rows], rank) for side in sides)
        table.add_row(name, f"{old:.2f} ms", f"{new:.2f} ms", f"{old / new:.2f}x")
    if labels := {at: truth[at] for at in rows if truth and truth[at]}:
        old, new = (
            np.mean([side[at].json()["label"] == label for at, label in labels.items()])
            for side in sides
        )
        table.add_row("Accuracy", f"{old:.2%}", f"{new:.2%}", f"{100 * (new - old):+.2f} points")
    console.print(table)
    share = np.mean([after[at].headers.get(_ENGINE_HEADER, ORIGINAL) != ORIGINAL for at in rows])
    likeness = _likeness([(before[at].json(), after[at].json()) for at in rows])
    console.print(f"On {len(rows):,} texts, an engine answered {share:.1%} and {likeness}.")


def _likeness(pairs: Sequence[tuple[Any, Any]]) -> str:
    """A classifier answers with a mapping, and an encoder with a vector."""
    if isinstance(pairs[0][0], dict):
        same = np.mean([old["label"] == new["label"] for old, new in pairs])
        return f"{same:.1%} of the labels are the same"
    cosines = [np.dot(old, new) / (math.hypot(*old) * math.hypot(*new) or 1) for old, new in pairs]
    return f"the mean cosine between the answers is {np.mean(cosines):.4f}"
