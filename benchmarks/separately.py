"""A check of `servetune try`: each archive alone in a server of its own, under a plain client.

python -m benchmarks.separately PLAIN BAKED --requests PATH
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from servetune.control.trying.bodies import Body, read_bodies
from servetune.hosts.torchserve.server import TorchServe

_WARMING, _TIMING = 10, 20  # seconds
_ROUNDS = 2


def _times(archive: Path, bodies: Sequence[Body]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        env = {"SERVETUNE_HOME": f"{folder}/store"}
        with TorchServe(
            archive.parent, {"m": archive.name}, workdir=Path(folder), env=env
        ) as server:
            started, times = time.monotonic(), []
            for body in itertools.cycle(bodies):
                reply = server.predict("m", body.content, {"content-type": body.kind})
                assert reply.status == 200, reply.text
                if (spent := time.monotonic() - started) > _WARMING + _TIMING:
                    break
                times += [1e3 * reply.seconds] * (spent > _WARMING)
            return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", type=Path, nargs=2)
    parser.add_argument("--requests", type=Path, required=True)
    options = parser.parse_args()
    bodies, times = read_bodies(options.requests), ([], [])
    for _ in range(_ROUNDS):
        for archive, kept in zip(options.archives, times):
            kept += _times(archive, bodies)
    before, after = map(statistics.median, times)
    print(json.dumps({"before_ms": before, "after_ms": after, "speedup": before / after}))


if __name__ == "__main__":
    main()
