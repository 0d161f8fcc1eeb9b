"""Wrap each archive, tune it in a real TorchServe, and compare it with the unwrapped one.

python -m benchmarks.matrix [ROW...] [--small] [--texts FILE] [--images DIR] [--audio DIR]
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.matrix.material import Material
from benchmarks.matrix.row import run
from benchmarks.matrix.rows import ROWS
from benchmarks.scratch import scratch_folder
from servetune.errors import ServeTuneError, one_line

HEADER = "| Row | Serves | Request | Module | Gate, or why not | Failed |\n" + "|---" * 6 + "|"


def line(result: dict[str, Any]) -> str:
    """A row of a Markdown table, with the figures of the first output. `--json` has all."""
    if engine := result["engine"]:
        named = [(*name.rpartition("."), value) for name, value in engine["figures"].items()]
        first = [(figure, value) for output, _, figure, value in named if output == named[0][0]]
        figures = ", ".join(f"{figure.replace('_', ' ')} {value:.3g}" for figure, value in first)
        speeds = f"{result['request_speedup']:.2f}x | {engine['speedup']:.1f}x"
        outcome = f"{engine['label']} | {speeds} | {result['rows']} rows: {figures}"
        if result["same"]:
            outcome += f"; {result['same']} of {result['compared']} replies are the same"
    else:
        outcome = f"original | | | {result['why']}"
    faults = "".join(f" **{fault}**" for fault in result["faults"])
    return f"| {result['row']} | {outcome} | {result['failed']} of {result['sent']}{faults} |"


def main() -> None:
    rows = {row.name: row for row in ROWS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(rows)}")
    parser.add_argument("--small", action="store_true", help="small models with seeded weights")
    parser.add_argument("--texts", type=Path, help="sentences, one a line, or a table")
    parser.add_argument("--images", type=Path, help="a folder of .jpg photographs")
    parser.add_argument("--audio", type=Path, help="a folder of 16-bit .wav files of speech")
    parser.add_argument("--torchserve", type=Path, help="a checkout, for its example handler")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds to wait for a build")
    parser.add_argument("--json", type=Path, help="append each result to this file")
    parser.add_argument("--keep", type=Path, help="work in this folder, and leave the logs there")
    options = parser.parse_args()
    if unknown := set(options.rows) - rows.keys():
        parser.error(f"there is no row {unknown.pop()}. --help lists them.")
    material = Material(
        options.small, options.texts, options.images, options.audio, options.torchserve
    )
    torch.set_num_threads(1)

    print(HEADER)
    faulty = []
    for row in map(rows.get, options.rows or rows):
        if lacking := row.lacks(material):
            print(f"| {row.name} | not run: it needs {lacking} | | | | |", flush=True)
            continue
        with scratch_folder() as scratch:
            folder = (options.keep or Path(scratch)).absolute() / row.name
            folder.mkdir(parents=True)
            try:
                result = run(row, material, folder, options.timeout)
            except ServeTuneError as error:
                print(f"| {row.name} | **{one_line(error)}** | | | | |", flush=True)
                print(error, file=sys.stderr)
                faulty.append(row.name)
                continue
        print(line(result), flush=True)
        faulty += [row.name] * bool(result["faults"])
        if options.json:
            with options.json.open("a") as file:
                file.write(json.dumps(result) + "\n")
    sys.exit(f"Faults in: {', '.join(faulty)}." if faulty else 0)


if __name__ == "__main__":
    main()
