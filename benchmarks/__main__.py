"""Every benchmark for this kind of machine, and then the tables.

python -m benchmarks --texts FILE --images DIR --json results.jsonl [--jobs 2]
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import tables
from benchmarks.workloads import add_arguments

# These time one thing after another, so nothing may run beside them.
_ALONE = {
    "cpu": ["requests distilbert/single --build-load --requests 600", "overhead minilm/single"],
    "gpu": ["overhead bert/single"],
}
# In these the contenders take turns, and other work slows them all.
_SIDE_BY_SIDE = {
    "cpu": [
        "modules bert/passages --rows 480",
        "modules distilbert/batches",
        "modules minilm/batches",
        "modules distilbert/single",
        "modules vit/single --rows 1000",
        "modules resnet/single",
        "modules bert/single --rows 1000",
        "modules minilm/single",
        "modules distilbert/clusters --rows 1000",
        "modules distilbert/padded --rows 1000",
        "requests distilbert/padded --rows 1000 --requests 300",
    ],
    "gpu": [
        *(f"modules bert/{traffic}" for traffic in ("batches", "passages", "single", "clusters")),
        "modules vit/batches",
        "modules wav2vec2/lengths",
        "modules resnet/batches",
        "modules distilbert/passages",
        "requests bert/single --requests 600",
        "requests bert-classifier/single --requests 600",
    ],
}


def main() -> None:
    own = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    own.add_argument("--jobs", type=int, default=1, help="how many may run at once")
    parser = argparse.ArgumentParser(description=__doc__, parents=[own], allow_abbrev=False)
    add_arguments(parser)
    options, shared = parser.parse_args(), own.parse_known_args()[1]
    if not (options.images and options.json):
        parser.error("--images and --json are needed.")

    def fails(part: str) -> bool:
        name, *arguments = part.split()
        command = [sys.executable, "-m", f"benchmarks.{name}", *arguments, *shared]
        return subprocess.run(command, check=False).returncode != 0

    machine = "gpu" if torch.cuda.is_available() else "cpu"
    failed = [part for part in _ALONE[machine] if fails(part)]
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {part: pool.submit(fails, part) for part in _SIDE_BY_SIDE[machine]}
    failed += [part for part, run in runs.items() if run.result()]
    tables.show(tables.read(options.json))
    sys.exit(f"Failed: {'; '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
