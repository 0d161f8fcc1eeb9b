"""The results in a `--json` file as Markdown tables, and as the README's chart.

python -m benchmarks.tables results.jsonl [--chart FILE.png]
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

OURS = "ServeTune"
Result = dict[str, Any]


def read(path: Path) -> list[Result]:
    """The latest result of each benchmark, workload and machine."""
    results = map(json.loads, path.read_text().splitlines())
    return list({(r["benchmark"], r["workload"], r["hardware"]): r for r in results}.values())


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def _peer(found: Result) -> str:
    low, high = found["ratio_range"]
    forms = {"pass": "**{}**", "refuse": "{}, fails the gate", "undecided": "{}, undecided"}
    form = forms.get(found.get("verdict"), "{}")
    return form.format(f"{found['ratio']:.2f} ({low:.1f}-{high:.1f})")


def _modules(results: Sequence[Result]) -> None:
    peers = [*dict.fromkeys(name for r in results for name in r["contenders"] if name != OURS)]
    titles = {"over_limit": "Ours over the limit", "by_hand_over_limit": "Hand-built over it"}
    limits = {key: title for key, title in titles.items() if any(key in r for r in results)}
    rows = [
        [r["workload"], f"`{r['engine']}`", f"{r['contenders'][OURS]['ms']:.3g}"]
        + [_peer(r["contenders"][name]) if name in r["contenders"] else "" for name in peers]
        + [f"{r[key]:.2f}" if key in r else "" for key in limits]
        for r in results
    ]
    _table(["Workload", "Engine", "ms", *peers, *limits.values()], rows)


def _requests(results: Sequence[Result]) -> None:
    def pair(r: Result, key: str) -> str:
        return f"{r['plain'][key]:.3g} to {r['tuned'][key]:.3g}" if key in r["plain"] else ""

    keys = ("p50_ms", "p99_ms", "per_second", "accuracy")
    rows = [
        [
            r["workload"],
            f"{r['speedup']:.1f}",
            *(pair(r, key) for key in keys),
            f"{r['failed']} of {r['sent']}",
        ]
        for r in results
    ]
    _table(["Workload", "Speed-up", "p50 ms", "p99 ms", "A second", "Accuracy", "Failed"], rows)


def show(results: Sequence[Result]) -> None:
    groups = defaultdict(list)
    for result in results:
        groups[result["hardware"], result["benchmark"]].append(result)
    for (hardware, benchmark), found in groups.items():
        print(f"{benchmark} with {hardware}\n")
        {"modules": _modules, "requests": _requests}.get(benchmark, print)(found)


def chart(results: Sequence[Result], path: Path) -> None:
    """Speed against eager PyTorch: ours, and that of the fastest peer that passes the gate."""
    from matplotlib.figure import Figure

    rows = [r for r in results if r["benchmark"] == "modules"][::-1]
    figure = Figure(figsize=(8, 0.48 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    for place, result in enumerate(rows):
        found = result["contenders"]
        (peer,) = (name for name in found if name != OURS and found[name].get("verdict") == "pass")
        for name, shift, colour in ((OURS, 0.2, "#1f6feb"), (peer, -0.2, "#afb8c1")):
            speed = found["eager"]["ms"] / found[name]["ms"]
            bar = axes.barh(place + shift, speed, 0.38, color=colour)
            axes.bar_label(bar, [f"{speed:.1f} {name}"], padding=3, fontsize=8)
    names = [f"{r['workload']}, {'GPU' if '(sm_' in r['hardware'] else 'CPU'}" for r in rows]
    axes.set_yticks(range(len(rows)), names, fontsize=9)
    axes.set_xlabel(
        "Module call, times as fast as eager PyTorch. Grey: the best peer that passes the gate",
        fontsize=9,
    )
    axes.margins(x=0.3, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    show(results := read(options.results))
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
