"""The module call: ServeTune against its peers, interleaved in one process.

    python -m benchmarks.modules distilbert/padded resnet/single --texts FILE --images DIR

It runs on the GPU if there is one, and otherwise on one thread of the CPU.
"""

from __future__ import annotations

import argparse
import copy
import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.config

from benchmarks import peers
from benchmarks.peers import Inputs, Peer
from benchmarks.tables import OURS
from benchmarks.worker import NAME, Worker
from benchmarks.workloads import Workload, add_arguments, record, work_folder
from servetune.accuracy.evidence import Evidence
from servetune.accuracy.verdict import DECISIVE_ROWS, judge
from servetune.control.status import model_status
from servetune.model.answers import answer, rows_first
from servetune.versions import zip_equal

_EXACT_SHAPES = 5
_CALIBRATION_ROWS, _FEWEST_JUDGED = 128, 64
_SHORT_CALL, _LONG_CALL = 0.1, 5.0  # seconds, of the original
_BY_HAND = "hand-built TensorRT"


class Bench(Worker):
    """One workload. `prepare` builds every contender; `measure` wants a quiet machine."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        super().__init__(workload, folder)
        self.rows = sum(len(next(iter(call.values()))) for call in self.calls) / len(self.calls)
        self.calibrating = math.ceil(_CALIBRATION_ROWS / self.rows)  # the first calls
        self.contenders: dict[str, Peer] = {}
        self.limits: list[tuple[Inputs, Callable[[], None]]] = []

    def prepare(self) -> None:
        self.record()
        count = 16 if self.on_gpu else 32 if self.call_seconds < _SHORT_CALL else 8
        self.rounds = 15 if self.on_gpu else 5
        if self.call_seconds > _LONG_CALL:
            count, self.rounds = 2, 3
        self.timed = self.calls[1 :: (len(self.calls) // count) | 1][:count]
        self.contenders[OURS] = self.tuned
        plain = copy.deepcopy(self.tuner.interceptors[0].module)  # a copy is not tuned
        found, recurring = self.contenders, self.workload.traffic != "lengths"
        found["eager"] = peers.eager(plain)
        if recurring or not self.on_gpu:  # there, each peer would compile for each length
            self._add_compiled_peers(plain)
            self._add_exported_peers()
        self.adopt()
        for call in self.timed * (10 if self.on_gpu and recurring else 1):  # they earn graphs
            found[OURS](call)
        time.sleep(5 if self.on_gpu else 0)
        self.status = model_status(NAME)

    def _add_compiled_peers(self, plain: torch.nn.Module) -> None:
        for name, freezing in (("torch.compile", False), ("torch.compile, frozen", True)):
            peer = self.contenders[name] = peers.compiled(plain, self.on_gpu, freezing)
            with torch._inductor.config.patch(freezing=freezing):  # Dynamo reads it too
                for call in self.timed * (3 if self.on_gpu else 1):
                    peer(call)

    def _add_exported_peers(self) -> None:
        found = self.contenders

        def export():
            return [
                a.export for a in self.tuner.target.store.ledger().attempts.values() if a.export
            ]

        self.until(lambda _: export())
        graph = self.tuner.target.store.fetch(export()[0].artifact) / "model.onnx"
        if self.on_gpu:
            by_size = sorted(self.timed, key=lambda call: next(iter(call.values())).numel())
            spaced = by_size[len(by_size) // (2 * _EXACT_SHAPES) :: len(by_size) // _EXACT_SHAPES]
            exact = [*{next(iter(c.values())).shape: c for c in spaced[:_EXACT_SHAPES]}.values()]
            exact = exact if self.workload.options.limit else []
            found[_BY_HAND], replays = peers.tensorrt_peers(
                graph, self.calls, self.timed, exact, self.folder
            )
            self.limits = list(zip_equal(exact, replays))
        else:
            convolutional = self.workload.model == "resnet"
            few = self.calls[: self.calibrating]
            found["ONNX Runtime FP32"] = peers.onnx_runtime(graph)
            found["ONNX Runtime INT8"] = peers.hand_quantized(
                graph, few, convolutional, self.folder
            )
            found["OpenVINO"] = peers.open_vino(graph)
            found["OpenVINO INT8"] = peers.open_vino(graph, few, convolutional)

    def accuracy(self, name: str) -> dict[str, Any]:
        """The gate's verdict on the traffic. ServeTune's is the one on its held-out rows.

        As in the builder, INT8 is judged on rows that did not calibrate it, and past an early pass.
        """
        route = self.tuner.adopter.engine.routes[0]
        if name == OURS:
            return {"verdict": "pass", "rows": route.rows, "figures": route.figures}
        if name == "eager":
            return {"verdict": "pass", "rows": 0, "figures": {}}
        outputs, evidence = route.outputs, Evidence()
        pairs = list(zip_equal(self.calls, self.references))
        enough = {"refuse": _FEWEST_JUDGED, "pass": _FEWEST_JUDGED, "undecided": math.inf}
        if name.endswith("INT8"):
            pairs, enough["pass"] = pairs[self.calibrating :] or pairs, DECISIVE_ROWS
        if self.on_gpu:  # other shapes would each need a compilation
            shapes = {tuple(t.shape for t in call.values()) for call in self.timed}
            pairs = [pair for pair in pairs if tuple(t.shape for t in pair[0].values()) in shapes]
        for call, reference in pairs:
            original = answer(list(call.values()), reference, True, outputs.mask)
            evidence.add(outputs.rules, original, rows_first(self.contenders[name](call), True))
            verdict = judge(evidence, self.tuner.settings.gate)
            if evidence.rows >= enough[verdict.outcome]:
                break
        return {"verdict": verdict.outcome, "rows": evidence.rows, "figures": verdict.figures}

    def interleave(self, runs: Sequence[Sequence[Callable[[], Any]]], rounds: int) -> np.ndarray:
        """Milliseconds by round, call and contender.

        The contenders take turns, each with all the calls. Unless those are long, one call warms
        the caches before each turn, and one round before all.
        """
        warms = int(self.call_seconds <= _LONG_CALL)
        times = np.empty((rounds + warms, len(runs), len(runs[0])))
        finish = torch.cuda.current_stream().synchronize if self.on_gpu else lambda: None
        for turn, place, index in np.ndindex(len(times), len(runs[0]), len(runs)):
            which = (place + turn) % times.shape[2]
            if warms and index == 0:
                runs[-1][which]()
                finish()
            started = time.perf_counter()
            runs[index][which]()
            finish()
            times[turn, index, which] = 1e3 * (time.perf_counter() - started)
        return times[warms:]

    def _with_new_lengths(self, names: Sequence[str]) -> list[list[Callable[[], Any]]]:
        """Each run is a sample shorter than its last, so that no contender has met its length."""

        def shrinking(peer: Peer, call: Inputs) -> Callable[[], Any]:
            cut = iter([{k: v[:, :-n].clone() for k, v in call.items()} for n in range(1, 40)])
            return lambda: peer(next(cut))

        return [[shrinking(self.contenders[name], call) for name in names] for call in self.timed]

    def measure(self) -> dict[str, Any]:
        names = list(self.contenders)
        runs = [[partial(self.contenders[name], call) for name in names] for call in self.timed]
        if self.workload.traffic == "lengths":
            runs = self._with_new_lengths(names)
        times = self.interleave(runs, self.rounds)
        means, typical = times.mean(axis=1), np.median(times, axis=0).mean(axis=0)
        ratios = means / means[:, :1]
        result: dict[str, Any] = {"engine": self.status["engine"]["label"], "contenders": {}}
        for index, name in enumerate(names):
            result["contenders"][name] = {
                "ms": float(typical[index]),
                "ratio": float(typical[index] / typical[0]),
                "ratio_range": [float(ratios[:, index].min()), float(ratios[:, index].max())],
            }
        result["contenders"][OURS] |= self.accuracy(OURS)
        for name in sorted(names[1:], key=lambda name: result["contenders"][name]["ms"]):
            result["contenders"][name] |= self.accuracy(name)
            if result["contenders"][name]["verdict"] == "pass":
                break  # the slower ones cannot be the best peer
        if self.limits:
            rivals = self.contenders[OURS], self.contenders[_BY_HAND]
            runs = [[*(partial(r, call) for r in rivals), replay] for call, replay in self.limits]
            ours, by_hand, limit = np.median(self.interleave(runs, 30), axis=0).T
            shapes = [str(tuple(next(iter(call.values())).shape)) for call, _ in self.limits]
            result["limit"] = dict(zip_equal(shapes, zip_equal(ours.tolist(), limit.tolist())))
            result["over_limit"] = math.exp(np.log(ours / limit).mean())
            result["by_hand_over_limit"] = math.exp(np.log(by_hand / limit).mean())
        (build, *_), engines = self.status["builds"], self.status["engines"]
        first = min(engine["time"] for engine in engines)
        result["first_engine_s"] = first - build["started"]
        result["search_s"] = build["finished"] - build["started"]
        result["candidates"] = [c for build in self.status["builds"] for c in build["candidates"]]
        return result


def show(name: str, result: dict[str, Any]) -> None:
    times = f"first engine {result['first_engine_s']:.0f} s, search {result['search_s']:.0f} s"
    print(f"\n{name}: {result['engine']}; {times}")
    for c in result["candidates"]:
        print(f"  candidate {c['label']}: {c['verdict']}, {c['speedup']}x, {c['reason']}")
    for contender, found in result["contenders"].items():
        low, high = found["ratio_range"]
        judged = "{verdict} on {rows} rows {figures}".format(**found) if "verdict" in found else ""
        print(
            f"{contender:20} {found['ms']:9.3f} ms {found['ratio']:6.2f}x "
            f"({low:.2f} to {high:.2f}) {judged}"
        )
    if "limit" in result:
        print(f"{result['over_limit']:.2f} times the limit; (ours, limit) in ms: {result['limit']}")
        print(f"{_BY_HAND}: {result['by_hand_over_limit']:.2f} times the limit")


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="MODEL/TRAFFIC")
    parser.add_argument(
        "--no-limit", dest="limit", action="store_false", help="build no engines for exact shapes"
    )
    add_arguments(parser)
    return parser


def run(
    name: str, options: argparse.Namespace, when_ready: Callable[[], Any] = nullcontext
) -> None:
    torch.set_num_threads(1)
    with work_folder(options, f"modules/{name}") as folder, torch.inference_mode():
        bench = Bench(Workload(name, options), folder)
        bench.prepare()
        with when_ready():
            result = bench.measure()
        show(name, result)
        record(options, {"benchmark": "modules", "workload": name, **result}, bench.device)


def main() -> None:
    options, failed = arguments().parse_args(), []
    for name in options.workloads:  # each in a fresh process: a tuner runs until its process ends
        process = multiprocessing.get_context("spawn").Process(target=run, args=(name, options))
        process.start()
        process.join()
        failed += [name] * bool(process.exitcode)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
