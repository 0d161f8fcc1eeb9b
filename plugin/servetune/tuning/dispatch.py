"""Stands in for the builder on a replica, and has Ray run the real one on another node."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servetune.errors import Conflict, ServeTuneError, StoreError, one_line
from servetune.machine import settle
from servetune.policy import Job
from servetune.store.store import ModelStore, Store
from servetune.tuning.job import model_folder
from servetune.tuning.job.journal import Journal, new_lease
from servetune.versions import in_own_group, python_module

_RETRIES = 2
_POLL = 2.0
_RENEW_EVERY = 15.0

log = logging.getLogger("servetune")


def main() -> None:
    job = Job.model_validate_json(sys.stdin.buffer.read())
    settle(job.parent)
    model = Store(job.home).model(job.model)
    store, lease = model.target(job.target), new_lease(job).but(stage="waiting for a Ray node")
    try:
        store.hold(lease)
    except Conflict as conflict:
        log.info("%s", conflict)
        return

    def keep_place(released: bool = False) -> None:
        """Keep the lease while no builder has it, so that no other replica submits the same job."""
        with contextlib.suppress(OSError, StoreError, Conflict):
            held = store.builder()
            if held is None or released or held.seen < time.time() - _RENEW_EVERY:
                store.hold(lease.but(seen=time.time(), released=released))

    try:
        if store.ledger().runs == job.order.basis:
            _submit(_for_another_node(job, model), keep_place)
    except Exception as error:
        log.exception("The build on Ray failed.")
        cause = one_line(getattr(error, "cause", None) or error)
        with contextlib.suppress(Conflict):
            journal = Journal(job, store)
            journal.abandon("failed", f"The build on {job.settings.builder} failed: {cause}", False)
            journal.close()
    finally:
        keep_place(released=True)


def _for_another_node(job: Job, model: ModelStore) -> Job:
    """The model's folder is uploaded once."""
    store = model.target(job.target)
    archive = store.ledger().archive
    if archive is None or archive.id not in store.artifacts():
        folder = model.work_folder(job.target) / "archive"
        shutil.rmtree(folder, ignore_errors=True)
        model_folder.pack(Path(job.model_dir), folder)
        archive = store.put_artifact(folder)
        store.record(lambda ledger: ledger.but(archive=archive))
        shutil.rmtree(folder)
    device = "cpu" if job.device == "cpu" else "cuda:0"
    return job.but(archive=archive, python_path=(), device=device)


def task_options(job: Job) -> dict[str, Any]:
    """What Ray is to schedule by."""
    options: dict[str, Any] = {
        "name": f"servetune-{job.model}",
        "num_cpus": job.settings.build_threads or 1,
        "resources": dict(job.settings.builder_resources),
        "max_retries": _RETRIES,
        "retry_exceptions": [subprocess.CalledProcessError],
    }
    if job.device != "cpu":
        from ray._private.accelerators import NvidiaGPUAcceleratorManager as names

        # Only the driver's name for the card: Ray's name for a GeForce has every word in it.
        card = job.hardware.partition(" on ")[2].partition(" (sm_")[0]
        options |= {"num_gpus": 1, "accelerator_type": names._gpu_name_to_accelerator_type(card)}
    return options


def _submit(job: Job, keep_place: Callable[[], None]) -> None:
    try:
        import ray
    except ImportError:
        raise ServeTuneError(
            "Ray is not installed. Install ServeTune with its ray extra."
        ) from None
    from servetune.tuning.dispatch import build_here  # by its name, which is not __main__

    ray.init(job.settings.builder)
    task = ray.remote(build_here).options(**task_options(job)).remote(job.model_dump_json())
    # Each of Ray's tries has the builder's own time limit; this one is for finding no node.
    deadline = time.monotonic() + (_RETRIES + 2) * job.settings.build_timeout
    while not ray.wait([task], timeout=_POLL)[0]:
        if time.monotonic() > deadline:
            raise ServeTuneError(f"no node took it. Add one that has {job.hardware}.")
        keep_place()
    ray.get(task)


def build_here(text: str) -> None:
    """The Ray task: the same builder process that a worker would start."""
    job = Job.model_validate_json(text).but(parent=os.getpid())
    if not Store(job.home).model(job.model).target(job.target).artifacts():
        raise ServeTuneError(
            f"the node does not see the replica's store at {job.home}. "
            "Use an s3:// store, or a folder that both mount at the same path."
        )
    subprocess.run(
        **in_own_group(python_module("servetune.tuning.builder")),
        input=job.model_dump_json().encode(),
        env=job.environment(),
        check=True,
    )


if __name__ == "__main__":
    main()
    os._exit(0)
