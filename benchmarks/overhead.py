"""What tuning costs a worker: host time a call, the stall of a swap, and memory.

python -m benchmarks.overhead minilm/single --texts FILE
"""

from __future__ import annotations

import argparse
import itertools
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.worker import NAME, Worker
from benchmarks.workloads import Workload, add_arguments, record, work_folder
from servetune.control import operations
from servetune.control.status import model_status
from servetune.model.structure import build

_SWAPS = 10
_USUAL = 1000, 20  # calls, and distinct shapes among them


def _seconds(run: Callable[[], Any]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def host_time(worker: Worker) -> dict[str, float]:
    """Median microseconds outside the engine, over those of a bare call with the same result.

    `hot` repeats the engine's answers without running it. `cold` runs it, which evicts the
    interpreter from the CPU's caches on every call.
    """
    (state,), (interceptor,) = worker.tuner.states, worker.tuner.interceptors
    runner, result = state.live.loaded.runner, state.live.result
    engine, inside, kept = runner._engine, [0.0], []

    def running(arrays: Any) -> Any:
        started = time.perf_counter()
        kept[:] = engine.run(arrays)
        inside[0] = time.perf_counter() - started
        return kept

    def bare(**call: torch.Tensor) -> Any:
        outputs = runner._engine.run([call[name].numpy() for name in state.signature.names])
        return build(result, map(torch.from_numpy, outputs))

    def outside(forward: Any, call: Any, hot: bool) -> float:
        runner._engine = SimpleNamespace(run=running)
        first = _seconds(partial(forward, **call)) - inside[0]
        if not hot:
            return first
        runner._engine = SimpleNamespace(run=lambda _: kept)
        return float(np.median([_seconds(partial(forward, **call)) for _ in range(9)]))

    found = {}
    for name in ("hot", "cold"):
        pairs = [
            [outside(forward, call, name == "hot") for forward in (interceptor, bare)]
            for call in worker.calls[:500]
        ]
        ours, least = 1e6 * np.median(pairs, axis=0)
        found |= {f"{name}_us": float(ours - least), f"{name}_bare_us": float(least)}
    runner._engine = engine
    return found


def swap_stall(worker: Worker) -> dict[str, float]:
    """Milliseconds by which the slowest call passes the median: during swaps, and with none."""

    def request() -> None:
        with worker.tuner.board.request():
            worker.tuned(worker.calls[0])

    def longest(meanwhile: Callable[[], Any]) -> tuple[float, float]:
        times, started = [], time.monotonic()
        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(meanwhile)
            while not done.done():
                # The pause is timed too: a request that arrives in it waits for the interpreter.
                times.append(_seconds(lambda: (time.sleep(0.001), request())))
            done.result()
        return 1e3 * float(max(times) - np.median(times)), time.monotonic() - started

    count = 2 if worker.on_gpu else _SWAPS
    swapping, seconds = longest(lambda: [operations.reload(NAME) for _ in range(count)])
    quiet, _ = longest(partial(time.sleep, min(seconds, 10)))
    return {"swaps": count, "stall_ms": swapping, "stall_with_no_swap_ms": quiet}


def memory_growth(worker: Worker) -> dict[str, float]:
    """Resident megabytes after the usual traffic, and after ten times its calls and shapes."""
    draw, sizes = random.Random(0), list(itertools.product(range(4, 0, -1), range(57, 7, -1)))

    def after(calls: int, shapes: int) -> float:
        for size in itertools.islice(itertools.cycle(sizes[:: len(sizes) // shapes]), calls):
            torch.manual_seed(draw.getrandbits(32))
            ids = torch.randint(1000, 20000, size, device=worker.device)
            worker.tuned({"attention_mask": torch.ones_like(ids), "input_ids": ids})
        time.sleep(1)
        return psutil.Process().memory_info().rss / 1e6

    usual, tenfold = after(*_USUAL), after(*(10 * count for count in _USUAL))
    return {"usual_mb": usual, "tenfold_mb": tenfold, "growth": tenfold / usual - 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", metavar="MODEL/TRAFFIC", help="one with a text model")
    add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with work_folder(options, f"overhead/{options.workload}") as folder, torch.inference_mode():
        worker = Worker(Workload(options.workload, options), folder)
        worker.record()
        worker.adopt()
        result = {"engine": model_status(NAME)["engine"]["label"]}
        result |= swap_stall(worker) | memory_growth(worker)
        if not worker.on_gpu:  # last, since it tampers with the runner
            result |= host_time(worker)
    print(result)
    record(options, {"benchmark": "overhead", "workload": options.workload} | result, worker.device)


if __name__ == "__main__":
    main()
