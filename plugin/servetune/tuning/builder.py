"""The builder process: reads a job on standard input, and leaves all its results in the store."""

from __future__ import annotations

import logging
import os
import pkgutil
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from servetune import backends
from servetune.data import digest
from servetune.errors import Conflict, ServeTuneError, Untunable, discreet, one_line
from servetune.machine import free_memory, memory_limit, settle
from servetune.policy import Job, Task
from servetune.store.purge import catch_up
from servetune.store.store import ModelStore, Store
from servetune.tuning.job import model_folder
from servetune.tuning.job.device_lock import DeviceLock
from servetune.tuning.job.journal import Journal
from servetune.tuning.job.limits import CONTAINER, end_after, enforce

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger("servetune")


def main() -> None:
    job = Job.model_validate_json(sys.stdin.buffer.readline())  # the rest is the loader's
    settle(job.parent)
    model = Store(job.home).model(job.model)
    catch_up(model)  # on a Ray node, no worker does
    try:
        journal = Journal(job, model.target(job.target))
    except Conflict as conflict:
        log.info("%s", conflict)
        return
    work = model.work_folder(job.target)

    def leave() -> None:
        shutil.rmtree(work, ignore_errors=True)
        os._exit(0)

    journal.on_dismissal = leave
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if job.device != "cpu" else None
    lock = model.store.scratch("devices") / f"{digest(job.device, visible)}.lock"
    turn = DeviceLock(lock, journal.stage, job.model)

    def stuck(hindrance: str) -> None:
        advice = " Then run 'servetune rebuild'." if journal.is_last_try else ""
        journal.cut_short(f"{hindrance}.{advice}", final=journal.is_last_try)

    def stop(reason: str, setting: str) -> None:
        if setting == CONTAINER:
            advice = "Raise its memory limit, run fewer workers, or set servetune.builder."
            journal.cut_short(f"{reason}. {advice}", final=False)
        elif setting == "build_timeout" and (hindrance := turn.hindrance()):
            stuck(hindrance)
        else:
            advice = "Raise that setting, then run 'servetune rebuild'."
            passing = setting == "build_memory" and not job.settings.build_memory  # what was free
            journal.cut_short(f"{reason} ({setting}). {advice}", final=not passing)

    turn.take()
    reserve = group.reserve if (group := memory_limit()) else 0
    memory = job.settings.build_memory or int(0.8 * max(free_memory() - reserve, 0))
    deadline = enforce(job.settings.build_timeout, memory, stop)
    folder, give_up = work / "model", partial(end_after, stuck)
    initializing = turn.initializing(folder, job.loader.patience, deadline, give_up)
    try:
        with _concluding(journal):
            shutil.rmtree(work, ignore_errors=True)
            run_tasks(_load(job, model, folder, initializing), model, journal, work)
    finally:
        shutil.rmtree(work, ignore_errors=True)
        turn.leave()
    journal.close()


@contextmanager
def _concluding(journal: Journal, signature: str | None = None) -> Iterator[None]:
    """Whatever goes wrong ends as a sentence in the ledger."""
    from servetune.model.memory import TooLittleMemory, is_out_of_memory

    try:
        yield
    except Conflict:
        raise
    except Untunable as error:
        log.exception("The module cannot be tuned.")
        journal.abandon("refused", one_line(error), True, signature, error.refusal)
    except TooLittleMemory as error:
        journal.abandon("skipped", f"The build was skipped: {error}", False, signature)
    except Exception as error:
        log.exception("The build failed.")
        passing = isinstance(error, (OSError, ServeTuneError)) or is_out_of_memory(error)
        final = journal.is_last_try and not passing
        journal.abandon("failed", f"The build failed: {one_line(error)}", final, signature)


@discreet()
def run_tasks(
    modules: dict[str, nn.Module], model: ModelStore, journal: Journal, work: Path
) -> None:
    """Carry out the order on modules that are loaded. A task's failure does not end the rest."""
    from servetune.model.generators import decoding_steps, encoders

    modules = {**modules, **decoding_steps(modules), **encoders(modules)}
    for task in journal.job.order.tasks:
        folder = work / task.signature
        folder.mkdir(parents=True)
        with _concluding(journal, task.signature):
            _tune(task, modules, model, journal, folder)
        shutil.rmtree(folder)


def _load(
    job: Job, model: ModelStore, folder: Path, initializing: AbstractContextManager[None]
) -> dict[str, nn.Module]:
    """Have the host load the modules again, in a copy of the model's folder."""
    import torch

    from servetune.model.discovery import find_modules
    from servetune.model.identity import hardware_of, weights_digest
    from servetune.model.memory import require_memory

    require_memory(torch.device("cpu"), 6 * job.weight_bytes + 2**29, "it")
    device = torch.device(job.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        require_memory(device, 4 * job.weight_bytes + 2**30, "it")

    here, shared = hardware_of(device, job.backends), {b.name for b in job.shared_backends()}
    # Those that come with torch are left out where torch, or the host's processor, differs.
    needed = {name for name in job.backends if backends.get(name).needs == "graph"}
    if not (shared and shared >= needed and job.hardware.endswith(f" on {here.machine}")):
        raise ServeTuneError(
            f"the builder has {here.description} but the worker {job.hardware}. Give both the "
            "same releases, and choose the builder's nodes with servetune.builder_resources."
        )

    model_folder.enter(job, model.target(job.target), folder)
    os.environ["SERVETUNE_BUILDER"] = "1"
    load = pkgutil.resolve_name(job.loader.function)
    with initializing:
        roots = load(job, folder)
    modules = find_modules(roots, job.settings.modules)
    if weights_digest(modules, portable=job.copied) != job.weights:
        start = "initialize" if job.model_dir else "load"
        raise Untunable(
            f"A fresh {start} gives other weights than the worker has, so an engine built from "
            "it would be wrong.",
            f"Load every weight in {start}, and change none afterwards.",
        )
    torch.set_num_threads(job.build_threads)
    return modules


def _tune(
    task: Task, modules: dict[str, nn.Module], model: ModelStore, journal: Journal, work: Path
) -> None:
    import torch

    from servetune.model.generators import ENCODER
    from servetune.tuning.original.decoder import Decoder
    from servetune.tuning.original.module import Original
    from servetune.tuning.original.recording import Recording
    from servetune.tuning.served.attempt import judge_again, tune

    job, traffic = journal.job, model.traffic(task.signature)
    signature = traffic.signature()
    if signature is None or signature.module not in modules:
        raise ServeTuneError("its samples are gone. Recording goes on.")
    journal.stage("studying the samples")
    original = Original(modules[signature.module], signature, torch.device(job.device))
    samples = Recording(original, traffic, task, job)
    if signature.module.endswith(ENCODER):
        generator = modules[signature.module.removesuffix(ENCODER)]
        samples.decoder = Decoder(generator, signature.names, samples.steps)
    attempt = judge_again(samples, journal) if journal.judging else tune(samples, journal, work)
    journal.conclude(task.signature, attempt.but(since=task.since, only_since=task.only_since))


if __name__ == "__main__":
    main()
    os._exit(0)  # a handler's own threads must not keep the builder alive
