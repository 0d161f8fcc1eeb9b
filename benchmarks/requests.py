"""Whole requests through a real TorchServe: the wrapped archive against the unwrapped one.

python -m benchmarks.requests distilbert/single --texts FILE [--build-load]
"""

from __future__ import annotations

import argparse
import itertools
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.workloads import Workload, add_arguments, is_settled, record, work_folder
from servetune.control import operations
from servetune.control.status import model_status
from servetune.hosts.torchserve.archives import make_archive, wrap_archive
from servetune.hosts.torchserve.server import Reply, TorchServe

_CLIENTS = 4
_LOAD = 0.3
_WARMING = 15000 if torch.cuda.is_available() else 3500


class Run:
    def __init__(self, server: TorchServe, home: Path, bodies: Sequence[Any]) -> None:
        self.server, self.home, self.bodies = server, home, bodies
        self.sent = self.failed = 0

    def send(self, model: str, body: Any) -> Reply:
        reply = self.server.predict(model, body)
        self.sent += 1
        self.failed += reply.status != 200
        return reply

    def status(self) -> dict[str, Any]:
        return model_status("tuned", self.home)

    def tune(self, timeout: float) -> dict[str, Any]:
        """One pass through the traffic, and then no more until the builder has finished."""
        started, adopted, shown = time.monotonic(), {}, None
        remaining = iter(self.bodies)
        passed = quiet = None
        while time.monotonic() - started < timeout:
            if chunk := list(itertools.islice(remaining, 20)):
                for body in chunk:
                    self.send("tuned", body)
            else:
                passed = passed or time.monotonic() - started
                time.sleep(0.5)
            status, now = self.status(), time.monotonic() - started
            if status["engine"]:
                adopted.setdefault(status["engine"]["label"], round(now, 1))
            if (stage := (status["builder"] or {}).get("stage", status["state"])) != shown:
                print(f"{now:6.1f} s  {(shown := stage)}", flush=True)
            quiet = (quiet or now) if passed and is_settled(status) else None
            waiting = "undecided" in status["why"]
            if quiet and now - quiet > (15 if waiting else 1):
                break
        return {"pass_seconds": passed, "adopted_at_seconds": adopted, "status": self.status()}

    def warm(self) -> None:
        """The frontend's JVM needs thousands of requests to reach its speed, for both models."""
        for body in itertools.islice(itertools.cycle(self.bodies), _WARMING):
            self.send("tuned", body)

    def side_by_side(self, count: int) -> dict[str, list[Reply]]:
        """The two take turns, twenty requests at a time."""
        replies: dict[str, list[Reply]] = {"plain": [], "tuned": []}
        for body, model in itertools.product(self.bodies[:20], replies):
            self.send(model, body)
        bodies = self.bodies[:count]
        for start, model in itertools.product(range(0, len(bodies), 20), replies):
            replies[model] += [self.send(model, body) for body in bodies[start : start + 20]]
        return replies

    def throughput(self, model: str, seconds: float = 3.0) -> float:
        started = time.monotonic()

        def client(offset: int) -> int:
            bodies = itertools.cycle(self.bodies[offset::_CLIENTS])
            timely = itertools.takewhile(lambda _: time.monotonic() < started + seconds, bodies)
            return sum(self.send(model, body).status == 200 for body in timely)

        with ThreadPoolExecutor(_CLIENTS) as pool:
            return sum(pool.map(client, range(_CLIENTS))) / (time.monotonic() - started)

    def paced(self, gap: float, going: Callable[[int], bool]) -> list[float]:
        """Latencies, counted from when each request was due."""
        started, latencies = time.perf_counter(), []
        for index, body in enumerate(itertools.cycle(self.bodies)):
            if not going(index):
                break
            time.sleep(max(0.0, started + index * gap - time.perf_counter()))
            due = min(time.perf_counter(), started + (index + 1) * gap)
            self.send("tuned", body)
            latencies.append(1e3 * (time.perf_counter() - due))
        return latencies

    def build_load(self, mean_seconds: float) -> dict[str, float]:
        """p99 at 30% load while a whole rebuild runs, against before and after it."""
        gap = mean_seconds / _LOAD
        count = int(25 / gap)
        idle = self.paced(gap, lambda index: index < count)
        with ThreadPoolExecutor(1) as pool:
            rebuilt = pool.submit(operations.rebuild, "tuned", self.home, wait=True)
            busy = self.paced(gap, lambda _: not rebuilt.done())
            print(rebuilt.result())
        idle += self.paced(gap, lambda index: index < count)
        before, during = (float(np.quantile(times, 0.99)) for times in (idle, busy))
        return {"p99_idle": before, "p99_building": during, "ratio": during / before}


def summary(replies: Sequence[Reply], right: Sequence[str] | None) -> dict[str, float]:
    times = [1e3 * reply.seconds for reply in replies]
    found = {f"p{q}_ms": float(np.percentile(times, q)) for q in (10, 50, 90, 99)}
    if right:
        picks = [reply.json()["label"] for reply in replies]
        found["accuracy"] = 100 * float(np.mean(np.array(picks) == right[: len(picks)]))
    return found


def measure(
    workload: Workload, options: argparse.Namespace, folder: Path, when_ready: Callable[[], Any]
) -> dict[str, Any]:
    store, home = folder / "store", folder / "home"
    store.mkdir()
    saved = workload.save(folder / "model")
    make_archive(store / "plain.mar", "model", workload.handler, [saved], workload.config())
    wrap_archive(store / "plain.mar", store / "tuned.mar", workload.settings)
    bodies = workload.requests()
    classes = json.loads((saved / "config.json").read_text()).get("id2label", {})
    labelled = workload.labels and workload.model == "distilbert"
    right = [classes[label] for label in workload.labels or ()] if labelled else None

    env = {"SERVETUNE_HOME": str(home), "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    models = {"plain": "plain.mar", "tuned": "tuned.mar"}
    quiet = {"async_logging": "true"}
    with TorchServe(store, models, workdir=folder / "server", env=env, properties=quiet) as server:
        run = Run(server, home, bodies)
        run.send("tuned", bodies[0])
        time.sleep(3)
        result = run.tune(options.timeout)
        run.warm()
        with when_ready():
            replies = run.side_by_side(options.requests or len(bodies))
            for model, received in replies.items():
                result[model] = summary(received, right) | {"per_second": run.throughput(model)}
        engines = [reply.headers["X-ServeTune-Engine"] for reply in replies["tuned"]]
        result["engine_share"] = 1 - engines.count("original") / len(engines)
        if options.build_load:
            result["build_load"] = run.build_load(np.mean([r.seconds for r in replies["tuned"]]))
    speedup = result["plain"]["p50_ms"] / result["tuned"]["p50_ms"]
    return result | {"speedup": speedup, "sent": run.sent, "failed": run.failed}


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="MODEL/TRAFFIC")
    parser.add_argument("--requests", type=int, help="how many to time; by default a whole pass")
    parser.add_argument("--build-load", action="store_true", help="also time during a rebuild")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds to wait for tuning")
    add_arguments(parser)
    return parser


def run(
    name: str, options: argparse.Namespace, when_ready: Callable[[], Any] = nullcontext
) -> None:
    with work_folder(options, f"requests/{name}") as folder:
        result = measure(Workload(name, options), options, folder, when_ready)
    status = result.pop("status")
    print(f"\n{name}: {status['why']}")
    result["candidates"] = [c for build in status["builds"] for c in build["candidates"]]
    for c in result["candidates"]:
        print(f"  {c['label']}: {c['verdict']}, {c['speedup']}x, {c['reason']} {c['figures']}")
    for key in sorted(result.keys() - {"candidates"}):
        print(f"{key}: {result[key]}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    record(options, {"benchmark": "requests", "workload": name, **result}, device)


def main() -> None:
    options = arguments().parse_args()
    for name in options.workloads:
        run(name, options)


if __name__ == "__main__":
    main()
