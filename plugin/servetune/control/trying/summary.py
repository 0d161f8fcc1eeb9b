"""The answer of `try`, for a terminal of 80 columns."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from servetune.control.candidates import print_candidates
from servetune.control.terminal import plain_table, say
from servetune.control.trying.bench import WRAPPED
from servetune.control.trying.outcome import Outcome
from servetune.control.trying.server_tuning import Found


def print_summary(console: Console, outcome: Outcome, kept: Path | None) -> None:
    """What matters most comes last, where it stays on the screen."""
    found = outcome.document()
    print_candidates(console, (c for b in outcome.status["builds"][-1:] for c in b["candidates"]))
    console.print()
    if engine := found["engine"]:
        answered = f"{engine['label']} answered {found['engine_share']:.1%} of the requests."
        say(console, f"{answered} {found['why']}")
    else:
        say(console, found["why"])
    if outcome.search:
        _print_search(console, outcome.search)
    _print_times(console, found)
    _print_changes(console, found)
    for note in found["notes"]:
        say(console, f"Note: {note}", hanging=2)
    if kept:
        say(console, f"Report: {kept / 'report.html'}")
        home = shlex.quote(str(kept / "store"))
        console.print(f"Status: SERVETUNE_HOME={home} servetune status {WRAPPED}", soft_wrap=True)
    elif not engine:
        say(console, "For the builder's log, run again with --keep DIR.")
    if found["baked"]:
        say(console, f"Wrote {found['baked']}.")
    answer = f"The median request is {found['speedup']:.2f} times as fast."
    say(console, f"{answer} Failed requests: {found['failed']}.")


def _print_search(console: Console, found: Found) -> None:
    best, plain = found.tried[found.best], found.plain_tried[found.plain_best]
    console.print()
    say(console, f"Server: {found.best}, the best of {len(found.tried)} tried.")
    if found.plain_tried is not found.tried and plain.per_second:
        late = "" if found.space.meets(plain) else ", which miss the p99"
        say(
            console,
            f"In the search it gave {best.per_second / plain.per_second:.2f} times the throughput "
            f"of the plain archive at its own best settings{late} ({found.plain_best}).",
        )


def _print_times(console: Console, found: Mapping[str, Any]) -> None:
    before, after, clients = found["before"], found["after"], found["clients"]
    table = plain_table(f"{clients} client{'s' * (clients > 1)}", "Before", "After", "Gain")
    for column in table.columns[1:]:
        column.justify = "right"
    for name, key in (("Median", "p50_ms"), ("p99", "p99_ms")):
        old, new = before[key], after[key]
        table.add_row(name, f"{old:,.1f} ms", f"{new:,.1f} ms", f"{old / new:.2f}x")
    old, new = before["per_second"], after["per_second"]
    table.add_row("Requests a second", f"{old:,.1f}", f"{new:,.1f}", f"{new / old:.2f}x")
    console.print()
    console.print(table)
    if stages := found["stages_ms"]:
        names = {"frontend": "frontend and queue" if clients > 1 else "frontend"}
        table = plain_table("A tuned request", "Time", "Share")
        for column in table.columns[1:]:
            column.justify = "right"
        for stage, ms in stages.items():
            table.add_row(
                names.get(stage, stage), f"{ms:,.2f} ms", f"{ms / sum(stages.values()):.0%}"
            )
        console.print()
        console.print(table)
        if (slowest := max(stages, key=stages.get)) != "model":
            say(console, f"The bottleneck is not the model but the {names.get(slowest, slowest)}.")


def _print_changes(console: Console, found: Mapping[str, Any]) -> None:
    count, grave = (round(found[key] * found["compared"]) for key in ("changed", "changed_labels"))
    kinds = f": {grave} in a label or text, {count - grave} in numbers" if count else ""
    console.print()
    say(
        console,
        f"Changed: {count} of {found['compared']:,} responses ({found['changed']:.1%}){kinds}.",
    )
    for example in found["examples"]:
        request = example["request"]
        say(console, f"  {request if len(request) <= 76 else request[:73] + '...'}", hanging=2)
        where = f"{example['where']}: " if example["where"] else ""
        say(console, f"    {where}{example['before']} -> {example['after']}", hanging=6)
