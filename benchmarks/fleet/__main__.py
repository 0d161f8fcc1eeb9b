"""Requests and bytes that one replica of a tuned model sends to its bucket, by size of fleet.

python -m benchmarks.fleet [SIZE...]
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.fleet.services import BUCKET, S3Server, why_not
from benchmarks.matrix.handlers import network
from benchmarks.scratch import scratch_folder
from servetune.hosts.torchserve.archives import make_archive
from servetune.hosts.torchserve.user_handler import fresh_context, host_of
from servetune.serving.tuner import Tuner

_CALLS_A_SECOND = 20
_SECONDS = 240  # two periods of collecting
_SETTINGS = {"handler": "function.py", "precisions": "fp32", "min_speedup": 0, "max_samples": 1000}


class Replica:
    """A real tuner with its threads, and a count of what its S3 client does."""

    def __init__(self, folder: Path, name: str) -> None:
        torch.manual_seed(0)
        self.model, self.count = network.Network().eval(), Counter()
        context = fresh_context("m", folder, None, 1)
        context.model_yaml_config = {"servetune": _SETTINGS}
        self.tuner = Tuner(host_of(context, [SimpleNamespace(model=self.model)]), BUCKET)
        self.tuner.heartbeat = self.tuner.heartbeat.but(replica=name)
        with self.tuner.model.store.documents.blobs._client() as client:
            client.meta.events.register("before-send.s3", self._sending)
            client.meta.events.register("before-parse.s3", self._receiving)
        self.tuner.start()

    def _sending(self, request, **_) -> None:
        self.count["requests"] += 1
        self.count["bytes"] += int(request.headers.get("Content-Length", 0))

    def _receiving(self, response_dict, **_) -> None:
        body, headers = response_dict["body"], response_dict["headers"]
        self.count["bytes"] += (
            len(body) if isinstance(body, bytes) else int(headers["content-length"])
        )


@torch.no_grad()
def serve(replicas: list[Replica], seconds: float, draw: torch.Generator) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for replica in replicas:
            replica.model(torch.randn(1, 16, generator=draw))
        time.sleep(1 / _CALLS_A_SECOND - time.monotonic() % (1 / _CALLS_A_SECOND))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1, 8], metavar="SIZE")
    sizes = sorted(parser.parse_args().sizes)
    if lacking := why_not():
        sys.exit(f"This benchmark {lacking}.")
    torch.set_num_threads(1)
    draw, replicas = torch.Generator().manual_seed(0), []
    with (
        scratch_folder() as scratch,
        S3Server(Path(scratch)) as server,
    ):
        os.environ.update(server.env)
        folder = Path(scratch, "model")
        make_archive(
            folder, "m", Path(network.__file__).with_name("function.py"), [Path(network.__file__)]
        )
        print("| Replicas | Requests a minute, each | kB a minute, each |\n|---|---|---|")
        for size in sizes:
            replicas += [Replica(folder, f"r{n}") for n in range(len(replicas), size)]
            serve(replicas, 120 if size == sizes[0] else 30, draw)
            while not all(replica.tuner.heartbeat.engine for replica in replicas):
                serve(replicas, 1, draw)
            for replica in replicas:
                replica.count.clear()
            serve(replicas, _SECONDS, draw)
            total, minutes = sum((r.count for r in replicas), Counter()), size * _SECONDS / 60
            requests, kilobytes = total["requests"] / minutes, total["bytes"] / minutes / 1e3
            print(f"| {size} | {requests:.0f} | {kilobytes:.0f} |", flush=True)
        logging.disable()  # the tuners outlive the server by a moment


if __name__ == "__main__":
    main()
