"""The demo's closing tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from servetune.control.demo.measure import Comparison


def print_candidates(console: Console, status: Mapping[str, Any]) -> None:
    table = Table("Build", "Candidate", "Verdict", "Speed-up", "Rows", "Reason", box=box.SIMPLE)
    for number, build in enumerate(status.get("builds", ()), 1):
        for candidate in build["candidates"]:
            speedup = candidate.get("speedup")
            table.add_row(
                str(number),
                candidate.get("label") or candidate["precision"],
                candidate["verdict"],
                f"{speedup:.1f}x" if speedup else "",
                f"{candidate['rows']:,}" if candidate.get("rows") else "",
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


def print_comparison(console: Console, comparison: Comparison) -> None:
    before, after = comparison.before, comparison.after
    table = Table("Through TorchServe", "Before", "After", "", box=box.SIMPLE)
    for name, old, new in (
        ("Median", before.median_ms, after.median_ms),
        ("95th percentile", before.p95_ms, after.p95_ms),
    ):
        table.add_row(name, f"{old:.2f} ms", f"{new:.2f} ms", f"{old / new:.2f}x")
    if before.accuracy is not None and after.accuracy is not None:
        change = f"{100 * (after.accuracy - before.accuracy):+.2f} points"
        table.add_row("Accuracy", f"{before.accuracy:.2%}", f"{after.accuracy:.2%}", change)
    console.print(table)
    likeness = (
        f"{comparison.likeness:.1%} of the labels are the same"
        if comparison.classifier
        else f"the mean cosine between the answers is {comparison.likeness:.4f}"
    )
    console.print(
        f"On {comparison.requests:,} texts, an engine answered {comparison.engine_share:.1%} and "
        f"{likeness}."
    )
