"""The server, its store and its load, with ways to wait on them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.soak import model
from benchmarks.soak.load import CLIENTS, Load
from servetune.control.status import model_status, one_version
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archives import make_archive, ready_made_handler, wrap_archive
from servetune.hosts.torchserve.server import TorchServe
from servetune.settings import Settings
from servetune.store.store import Store
from servetune.store.target import TargetStore

WORKERS = 2
_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


class Broken(Exception):
    """The soak has found a fault."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Broken(fault)


class Site:
    def __init__(self, folder: Path, **more: Any) -> None:
        self.home, self.shadow_share = folder / "store", Settings(**more).shadow_share
        torch.manual_seed(0)
        original = model.Signals().eval().fitted()
        torch.save(original.state_dict(), folder / "weights.pth")
        make_archive(
            folder / "plain.mar",
            "soak",
            ready_made_handler("raw_tensors"),
            [],
            {"batchSize": CLIENTS // WORKERS, "maxBatchDelay": 3},
            serialized_file=folder / "weights.pth",
            model_file=Path(model.__file__),
        )
        settings = {"precisions": "int8", "cooldown": 1, "drift_window": 150, "search_time": 0}
        settings |= {"min_samples": 500, "max_samples": 2000} | more
        wrap_archive(folder / "plain.mar", folder / "models/soak.mar", settings)
        if os.geteuid() == 0:  # or the server could write to a read-only store
            ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)
        self.server = TorchServe(
            folder / "models",
            {"soak": "soak.mar"},
            workdir=folder / "server",
            env={"SERVETUNE_HOME": str(self.home), "OMP_NUM_THREADS": "1"},
            properties={"default_workers_per_model": str(WORKERS)},
        )
        self.load = Load(self.server, original)
        self.lost = 0
        """Requests that were in flight in a worker that was killed."""

    def status(self) -> dict[str, Any]:
        return model_status("soak", self.home)

    def described(self) -> dict[str, Any]:
        """The status as a worker gives it, which needs no store."""
        (found,) = self.server.manage("GET", "/models/soak?customized=true").json()
        return found["customizedMetadata"]

    @property
    def target(self) -> TargetStore:
        return next(iter(one_version("soak", self.home).targets.values()))

    def workers(self) -> list[psutil.Process]:
        (found,) = self.server.manage("GET", "/models/soak").json()
        return [psutil.Process(worker["pid"]) for worker in found["workers"]]

    def until(self, what: str, condition: Callable[[], Any], seconds: float = 300) -> Any:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(ServeTuneError, StopIteration):  # no worker has reported yet
                if found := condition():
                    return found
            time.sleep(0.4)
        raise Broken(f"{what} did not happen in {seconds:g} s. Status: {self.described()}")

    def traffic(self, requests: int = 100) -> set[str]:
        """Wait for more requests, and say who answered the last of them."""
        goal = self.load.sent + requests
        self.until("traffic", lambda: self.load.sent >= goal)
        return set(self.load.latest)

    def tuned(self, other_than: str | None = None) -> str:
        """Wait until one engine serves on every worker and no builder runs."""

        def engine() -> str | None:
            status = self.status()
            serving = [worker["engine"] for worker in status["workers"]]
            published = [e["id"] for e in status["engines"] if e["published"]]
            done = serving == published * WORKERS and not status["builder"]
            return serving[0] if done and serving[0] != other_than else None

        found = self.until("tuning", engine)
        self.until("serving by the engine", lambda: self.load.latest.count(found) >= 45)
        return found

    def is_building(self) -> bool:
        with contextlib.suppress(ServeTuneError, OSError):
            model = Store(self.home).model("soak")
            return any(model.target(name).builder() for name in model.targets())
        return False

    def builds(self) -> int:
        return self.target.ledger().runs
