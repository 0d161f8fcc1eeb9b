"""Making one candidate, in a process of its own: build it, load it, and run it once.

Compilers and engines can crash, or poison a CUDA context. Only a candidate that has survived
here is loaded by the builder itself.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys

import numpy as np
from pydantic import Field

from servetune import backends
from servetune.backends.interface import Order
from servetune.data import Data
from servetune.errors import ServeTuneError, discreet, one_line
from servetune.machine import settle
from servetune.store.manifests import Route
from servetune.versions import python_module, zip_equal

_ERROR = "error.txt"


class Trial(Data):
    backend: str
    order: Order
    parent: int = Field(default_factory=os.getpid)
    route: Route | None = None
    """Without one, the engine is only built."""
    dtypes: tuple[str, ...] = ()
    """NumPy's, of the inputs."""


def run_trial(trial: Trial) -> None:
    """Carry out the order. Raises ServeTuneError, saying what went wrong."""
    ended = subprocess.run(
        python_module(__name__),
        input=trial.model_dump_json().encode(),
        check=False,
    )
    if ended.returncode < 0:
        raise ServeTuneError(f"its process died of {signal.Signals(-ended.returncode).name}")
    if ended.returncode:
        report = trial.order.engine.with_name(_ERROR)
        raise ServeTuneError(report.read_text() if report.exists() else "its process failed")


def _run_on_cpu(trial: Trial, route: Route) -> None:
    """With no torch, which takes seconds to import."""
    engine = backends.get(trial.backend).load(trial.order.engine, "cpu", trial.order.threads)
    for example in route.envelope.examples():
        if route.envelope.admits(tuple(shape for shape, _ in example)):
            pairs = zip_equal(example, trial.dtypes)
            engine.run([np.full(*filled, dtype) for filled, dtype in pairs])


def _run_on_gpu(trial: Trial, route: Route) -> None:
    import torch

    from servetune.model.route import LoadedRoute

    order, folder = trial.order, trial.order.engine.parent
    loaded = LoadedRoute(route, folder, torch.device(order.device), order.threads, order.memory)
    loaded.warm()
    loaded.runner.save_cache(folder)  # If a capture must fail, then here and not in a worker.
    loaded.close()


def carry_out(trial: Trial) -> None:
    """In this process."""
    backends.get(trial.backend).build(trial.order)
    if trial.route:
        (_run_on_cpu if trial.order.device == "cpu" else _run_on_gpu)(trial, trial.route)


def main() -> None:
    trial = Trial.model_validate_json(sys.stdin.buffer.read())
    settle(trial.parent)
    try:
        carry_out(trial)
    except Exception as error:
        with discreet() if trial.order.batches else contextlib.nullcontext():
            logging.getLogger("servetune").exception("The candidate failed.")
            trial.order.engine.with_name(_ERROR).write_text(one_line(error))
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
