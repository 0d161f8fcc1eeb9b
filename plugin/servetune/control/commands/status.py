"""`servetune status`."""

import json
from typing import Annotated, Any, Optional

import typer
from rich.console import Console

from servetune.control.candidates import print_candidates
from servetune.control.status import all_statuses, model_status
from servetune.control.terminal import new_console, plain_table, say
from servetune.quantities import rounded
from servetune.store.store import default_home

_WORKERS = {
    "replica": "Replica",
    "pid": "Worker",
    "engine": "Engine",
    "calls": "Calls",
    "engine_calls": "By engine",
    "shadow_rows": "Shadow rows",
}
_ENGINES = {"id": "Stored engine", "label": "Kind", "speedup": "Module call", "state": "State"}


def status(
    model: Annotated[
        Optional[str], typer.Argument(help="NAME or NAME/VERSION; by default all.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what serves, and why."""
    statuses = [model_status(model)] if model else all_statuses()
    if as_json:
        print(json.dumps(statuses[0] if model else statuses, indent=2))
        return
    console = new_console()
    if not statuses:
        console.print(f"The store at {default_home()} has no models. Serve a wrapped archive.")
    for found in statuses:
        console.print(f"{found['model']}/{found['version']}: {found['state']}", style="bold")
        say(console, found["why"])
        if model:
            _details(console, found)


def _table(console: Console, columns: dict[str, str], rows: list[dict[str, Any]]) -> None:
    """`columns` has the heading of each key."""
    if rows:
        table = plain_table(*columns.values())
        for row in rows:
            table.add_row(*("-" if row[key] is None else str(row[key]) for key in columns))
        console.print()
        console.print(table)


def _details(console: Console, found: dict[str, Any]) -> None:
    request = found["request"] or {}
    ms = request.get("after_ms")
    stages = {
        "preprocessing": "preprocessing",
        "module": "model",
        "postprocessing": "postprocessing",
    }
    shares = (f"{request[f'{key}_share']:.0%} {name}" for key, name in stages.items())
    facts: list[list[Any]] = [
        *([["request", f"{rounded(ms)} ms: {', '.join(shares)}"]] if ms is not None else []),
        ["hardware", found["hardware"] or None],
        ["recorded", f"{found['rows']} rows"],
        ["calls", f"{found['calls']}, {found['engine_share']:.1%} of them served by an engine"],
        *(["fallback", f"{n}: {reason}"] for reason, n in found["fallbacks"].items()),
    ]
    facts += [["where", refusal["where"]] for refusal in found["refusals"] if refusal["where"]]
    problems = (w for w in found["workers"] if w["problem"] and w["problem"] not in found["why"])
    facts += [["problem", f"worker {w['pid']}: {w['problem']}"] for w in problems]
    if found["log"] and found["log"] not in found["why"]:
        facts.append(["log", found["log"]])
    if len(found["versions"]) > 1:
        facts.append(["versions", ", ".join(found["versions"])])
    if found["pin"]:
        facts.append(["pinned", found["pin"]])
    for route in found["engine"]["routes"] if found["engine"] else ():
        times = f"module call {route['original_ms']:g} ms -> {route['engine_ms']:g} ms"
        facts.append(["route", f"{route['call']}: {route['label']}, {times}"])
        facts.append(["", f"signature {route['signature']}, built with {route['release']}"])
        for name, kind in route["outputs"].items():
            also = " and as labels" if name in route["also_labels"] else ""
            facts.append(["output", f"{name}, judged as {kind}{also}"])
        facts += [["gate", f"{name} {value:g}"] for name, value in route["figures"].items()]
    console.print()
    for name, fact in facts:
        say(console, f"{name!s:9}{fact or '-'}", hanging=9)

    workers = [w | {"replica": f"{w['host']}/{w['replica']}"} for w in found["workers"]]
    _table(console, _WORKERS, workers)
    latest = found["builder"] or (found["builds"][-1] if found["builds"] else {"candidates": []})
    print_candidates(console, latest["candidates"])
    engines = [
        e | {"state": "banned" if e["banned"] else "published" if e["published"] else None}
        for e in found["engines"]
    ]
    _table(console, _ENGINES, engines)
