"""`servetune try` from start to end."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from servetune.control.bake import engine_files
from servetune.control.report.page import write_report
from servetune.control.status import one_version
from servetune.control.trying import measuring, preflight, server_tuning
from servetune.control.trying.bench import PLAIN, TUNED, WRAPPED, Bench
from servetune.control.trying.bodies import Body, require_enough, split
from servetune.control.trying.outcome import Outcome
from servetune.control.trying.progress import Progress
from servetune.control.trying.responses import TOLERANCE
from servetune.control.trying.tuning import Tuning
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archive_forms import Member, check_replaceable
from servetune.hosts.torchserve.archives import check_paths, read_config, wrap_archive
from servetune.hosts.torchserve.processes import exit_on_signals
from servetune.machine import usable_cores
from servetune.settings import Settings

_ONE_WORKER = {"minWorkers": 1, "maxWorkers": 1}
_RECORDING_DELAY = 10  # milliseconds, in which a wave of requests has arrived


@dataclass(frozen=True)
class Plan:
    """The command's options."""

    archive: Path
    overrides: Mapping[str, object] = field(default_factory=dict)
    bake: Path | None = None
    clients: int | None = None
    p99_ms: float | None = None
    tolerance: float = TOLERANCE
    timeout: float = 3600
    keep: bool = False
    """Whether the folder outlives the command."""

    @property
    def searches(self) -> bool:
        return self.clients is not None or self.p99_ms is not None


@contextmanager
def work_folder(keep: Path | None) -> Iterator[Path]:
    exit_on_signals()
    if keep is None:
        with tempfile.TemporaryDirectory(prefix="servetune-try-") as folder:
            yield Path(folder)
        return
    try:
        keep.mkdir(parents=True, exist_ok=True, mode=0o700)
        used = any(keep.iterdir())
    except OSError as error:
        raise ServeTuneError(f"{keep}: {error.strerror}. Give --keep a new folder.") from None
    if used:
        raise ServeTuneError(f"{keep} is not empty. Give --keep a new folder.")
    yield keep.absolute()


def try_archive(
    plan: Plan, bodies: Sequence[Body], source: object, folder: Path, progress: Progress
) -> Outcome:
    """`source` is what messages call the requests. Whatever can be refused early is."""
    config, settings = read_config(plan.archive, plan.overrides)
    require_enough(len(bodies), settings.min_samples, source)
    if plan.bake:
        check_paths(plan.archive, plan.bake)
        check_replaceable(plan.bake)
    bench, outcome = Bench(plan.archive, plan.overrides, folder), Outcome(len(bodies))
    progress.step(f"Starting a private TorchServe with {plan.archive.name}")
    bench.write_plain(PLAIN, _ONE_WORKER | {"batchSize": 1})
    with bench.server:
        with bench.serving(PLAIN):
            seen, unseen = split(preflight.accepted(bench, bodies))
            outcome.notes += preflight.unsteadiness(bench, seen, plan.tolerance)
            batch = _own(config, "batchSize") or 1
            if plan.searches:
                batch, why_not = server_tuning.largest_batch(
                    bench, seen, plan.clients or 1, progress
                )
                outcome.notes += why_not
            baked, worker_bytes = _tune(plan, settings, bench, seen, batch, outcome, progress)
            if batch > 1 and plan.clients:  # One that is refused may fail its whole batch.
                for body in unseen:
                    if (reply := bench.ask(PLAIN, body)).status != 200:
                        outcome.refused[body] = reply
            seen, unseen = (
                [b for b in part if b not in outcome.refused] or part for part in (seen, unseen)
            )

        before, after, chosen = _ONE_WORKER, _ONE_WORKER, dict[str, object]()
        if plan.searches:
            space = server_tuning.space_of(plan.clients or 1, plan.p99_ms, batch, worker_bytes)
            outcome.search = found = server_tuning.search(bench, space, seen, baked, progress)
            workers = _own(config, "minWorkers") or server_tuning.default_workers(space)
            before, after = dict.fromkeys(_ONE_WORKER, workers), found.best.config
            chosen["threads"] = found.best.threads

        clients = plan.clients or 1
        progress.step(f"Comparing both archives on {len(unseen):,} requests that tuning never saw")
        bench.write_plain(PLAIN, before)
        bench.write_wrapped(TUNED, chosen | {"mode": "frozen"}, after, baked)
        with bench.serving(PLAIN, TUNED):
            for name in (TUNED, PLAIN):
                measuring.warm(bench, name, seen, clients, tuned=bool(baked) and name == TUNED)
            old, new = measuring.side_by_side(bench, (PLAIN, TUNED), unseen, clients, progress)
            outcome.compare(unseen, old, new, clients, plan.tolerance)
            if baked and not (status := bench.status(TUNED))["engine"]:
                outcome.notes.append(f"The baked archive did not keep its engine. {status['why']}")

    if plan.bake and (baked or plan.searches) and not outcome.failures:
        serving = after if plan.searches else {}
        outcome.notes += wrap_archive(
            plan.archive, plan.bake, {**plan.overrides, **chosen}, baked, serving
        )
        outcome.baked = plan.bake
    return outcome


def _own(config: Mapping[str, Any], key: str) -> int | None:
    value = config.get(key)
    return value if isinstance(value, int) and value > 0 else None


def _tune(
    plan: Plan,
    settings: Settings,
    bench: Bench,
    bodies: Sequence[Body],
    batch: int,
    outcome: Outcome,
    progress: Progress,
) -> tuple[dict[str, Member], int]:
    """The engine's files, if there is one, and the memory that a worker takes."""
    progress.step(f"Recording {len(bodies):,} requests")
    private: dict[str, object] = {
        "mode": "auto",
        "build_threads": settings.build_threads or usable_cores(),
        "min_samples": max(1, min(settings.min_samples, len(bodies) // 2)),
    }
    batching = {"batchSize": batch, "maxBatchDelay": _RECORDING_DELAY}
    bench.write_wrapped(WRAPPED, private, _ONE_WORKER | batching, {})
    with bench.serving(WRAPPED):
        tuning = Tuning(bench, progress)
        for body, reply in tuning.record(bodies, settings.max_samples, batch):
            if batch > 1 and reply.status:  # Another request of its batch may have been the cause.
                reply = bench.ask(WRAPPED, body)
            if reply.status != 200:
                outcome.note_failure(body, bench.ask(PLAIN, body), reply)
        progress.step("Building engines")
        outcome.status = status = tuning.build(plan.timeout)
        if plan.keep:
            write_report(WRAPPED, bench.server.workdir / "report.html", bench.home)
        baked, _ = engine_files(one_version(WRAPPED, bench.home))
        return baked, server_tuning.worker_bytes(status)
