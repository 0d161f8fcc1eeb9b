"""Two workers with batching and tokens, under load, through swaps, drift, kills and damage.

python -m benchmarks.soak [--short] [--keep DIR]
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.soak import trials
from benchmarks.soak.site import Broken, Site, require
from servetune.accuracy.verdict import judge
from servetune.settings import GateSettings

# So many replays do not fit the default budget on a busy machine.
_BRIEF = {"shadow_share": 0.25, "shadow_budget": 1, "backends": "onnxruntime"}


def soak(folder: Path, short: bool) -> None:
    site = Site(folder, **(_BRIEF if short else {}))
    load, started = site.load, time.monotonic()
    if short:
        load.light = site.is_building

    def run(trial: Callable[..., str], *arguments: object) -> None:
        found = trial(site, *arguments)
        print(f"{time.monotonic() - started:4.0f} s  {trial.__name__}: {found}", flush=True)
        require(len(load.failures) == site.lost, f"requests failed: {load.failures[-3:]}")

    with site.server, load.running():
        run(trials.first_engine)
        run(trials.swaps, 5 if short else 100)
        run(trials.new_shapes)
        run(trials.new_values)
        run(trials.killed_builders, ["building"] if short else trials.STAGES)
        run(trials.killed_worker)
        before = site.tuned(), site.builds()
    load.latest.clear()
    with site.server, load.running():
        run(trials.restart, *before)
        run(trials.unusable_store)
        run(trials.truncated_files)
        run(trials.deleted_store)

    verdict = judge(load.evidence, GateSettings())
    print(f"{load.sent} requests, {len(load.failures)} failed ({site.lost} in the killed worker).")
    print(f"All answers together: {verdict.outcome}, {verdict.reason}. {verdict.figures}")
    require(len(load.failures) == site.lost, f"requests failed: {load.failures[-3:]}")
    require(verdict.outcome == "pass", "the answers do not meet the gate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="fewer swaps and kills, and less load")
    parser.add_argument("--keep", type=Path, help="work in this new folder, and leave the logs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            soak(folder, options.short)
        except Broken as fault:
            sys.exit(f"The soak failed: {fault}")


if __name__ == "__main__":
    main()
