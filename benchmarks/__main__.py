"""Every benchmark for this kind of machine, and then the tables.

python -m benchmarks --texts FILE --images DIR --json results.jsonl
"""

from __future__ import annotations

import argparse
import subprocess
import sys

import torch

from benchmarks import tables
from benchmarks.workloads import add_arguments

_CPU = [
    ["modules", *(f"distilbert/{kind}" for kind in ("single", "batches", "clusters", "padded"))],
    ["modules", "minilm/single", "bert/single", "resnet/single", "vit/single"],
    ["modules", "minilm/batches", "bert/passages"],
    ["requests", "distilbert/single", "--build-load"],
    ["requests", "distilbert/padded", "--requests", "300"],
    ["overhead", "minilm/single"],
]
_GPU = [
    ["modules", "bert/single", "bert/batches", "bert/clusters", "resnet/batches"],
    ["modules", "bert/passages", "vit/batches", "distilbert/passages", "wav2vec2/lengths"],
    ["requests", "bert/single", "bert-classifier/single", "--requests", "600"],
    ["overhead", "bert/single"],
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    options = parser.parse_args()
    if not (options.images and options.json):
        parser.error("--images and --json are needed.")
    for name, *arguments in _GPU if torch.cuda.is_available() else _CPU:
        command = [sys.executable, "-m", f"benchmarks.{name}", *arguments, *sys.argv[1:]]
        subprocess.run(command, check=True)
    tables.show(tables.read(options.json))


if __name__ == "__main__":
    main()
