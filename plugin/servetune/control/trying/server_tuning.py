"""Searching the server's settings on the bench, for the tuned archive and for the plain one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import psutil

from servetune.control.trying import measuring
from servetune.control.trying.bench import PLAIN, Bench
from servetune.control.trying.bodies import Body
from servetune.control.trying.preflight import said
from servetune.control.trying.progress import Progress
from servetune.control.trying.responses import difference
from servetune.control.trying.search import LARGEST_BATCH, Result, Server, Space, climb
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archive_forms import Member
from servetune.machine import free_memory, usable_cores
from servetune.quantities import rounded

_BATCHED, _TRIAL = "batched", "trial"
_ROUNDING = 1e-3
_CHECKED = 32  # requests, at the least
_FILLING = 200  # milliseconds that a batch may wait, so that it is full
_SECONDS = 4.0
_MEMORY_SHARE = 0.4  # of what is free, for the workers of each of two archives


class Found(NamedTuple):
    space: Space
    best: Server
    tried: dict[Server, Result]
    plain_best: Server
    plain_tried: dict[Server, Result]


def largest_batch(
    bench: Bench, bodies: Sequence[Body], clients: int, progress: Progress
) -> tuple[int, list[str]]:
    """1, and a note, unless the handler's batched responses equal its single ones."""
    if (size := min(clients, LARGEST_BATCH)) == 1:
        return 1, []
    progress.step("Checking that the handler can take batches")
    alone = {body: bench.ask(PLAIN, body) for body in bodies[: max(_CHECKED, 2 * size)]}
    answered = [body for body, reply in alone.items() if reply.status == 200]
    bench.write_plain(_BATCHED, Server(1, 1, size, _FILLING).config)
    with bench.serving(_BATCHED):
        replies, _ = bench.together(_BATCHED, answered, size)
    for body, reply in zip(answered, replies):
        if reply.status != 200:
            return 1, [f"Batching is not offered: in a batch, {body.source} got {said(reply)}"]
        if found := difference(alone[body].body, reply.body, _ROUNDING):
            change = f"{found.place}, from {found.before} to {found.after}"
            return 1, [
                f"Batching is not offered: it changes the response to {body.source}{change}."
            ]
    return size, []


def worker_bytes(status: Mapping[str, Any]) -> int:
    with suppress(psutil.Error):
        return max(
            (psutil.Process(w["pid"]).memory_info().rss for w in status["workers"]), default=0
        )
    return 0


def space_of(clients: int, p99_ms: float | None, batch: int, worker_bytes: int) -> Space:
    import torch

    fitting = int(_MEMORY_SHARE * free_memory() / max(worker_bytes, 1))
    return Space(clients, usable_cores(), torch.cuda.device_count(), fitting, batch > 1, p99_ms)


def default_workers(space: Space) -> int:
    """TorchServe's, but for those that would have no client or no memory."""
    return max(1, min(space.gpus or space.cores, space.clients, space.most_workers))


def search(
    bench: Bench,
    space: Space,
    bodies: Sequence[Body],
    baked: Mapping[str, Member],
    progress: Progress,
) -> Found:
    """The plain archive is stood in for by a frozen one with no engine, which takes `threads`."""

    def measure(files: Mapping[str, Member], server: Server) -> Result:
        settings = {"mode": "frozen", "threads": server.threads}
        bench.write_wrapped(_TRIAL, settings, server.config, files)
        try:
            with bench.serving(_TRIAL):
                measuring.warm(bench, _TRIAL, bodies, space.clients, tuned=bool(files))
                side = measuring.under_load(bench, _TRIAL, bodies, space.clients, _SECONDS)
        except ServeTuneError:  # as when that many workers do not fit a GPU
            progress.detail(f"{server}: does not load")
            return Result(0.0, 0.0, sound=False)
        figures = side.figures()
        result = Result(figures["per_second"], figures["p99_ms"], side.answered == side.replies)
        rate, p99 = rounded(result.per_second, 4), rounded(result.p99_ms, 4)
        progress.detail(f"{server}: {rate} a second, p99 {p99} ms")
        return result

    progress.step("Searching the server's settings")
    best, tried = climb(space, partial(measure, baked))
    if not baked:
        return Found(space, best, tried, best, tried)
    progress.step("Searching them for the plain archive too")
    return Found(space, best, tried, *climb(space, partial(measure, {})))
