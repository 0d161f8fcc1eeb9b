"""A worker's heartbeat: what it says, and when it is written."""

from __future__ import annotations

import os
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from servetune.data import digest
from servetune.errors import Refusal
from servetune.hosting import Host
from servetune.machine import Process
from servetune.serving.interception import Interception
from servetune.serving.interceptor import Interceptor
from servetune.serving.recorder import Recorders
from servetune.store.records import Heartbeat
from servetune.store.store import ModelStore

_UNCHANGED_EVERY = 10.0
_URGENT = ("target", "engine", "reloads", "followed", "purges", "problem", "baked", "closed")
_REPLACED = Refusal(
    "module",
    "the handler replaced its module after initialize",
    "In TorchServe the new one is tuned, once it has stayed for some requests.",
)


def is_due(beat: Heartbeat, written: Heartbeat, pace: float) -> bool:
    """What an operator waits for is written at once, and counters at the store's pace."""
    urgent = any(getattr(beat, name) != getattr(written, name) for name in _URGENT)
    changed = beat.but(seen=written.seen) != written
    return urgent or abs(beat.seen - written.seen) >= (pace if changed else _UNCHANGED_EVERY)


def first(host: Host) -> Heartbeat:
    return Heartbeat(
        id=uuid.uuid4().hex[:12],
        process=Process.current(),
        started=time.time(),
        seen=0.0,
        version=host.version,
        replica=digest(Process.current().namespace, os.getppid(), length=8),
        model_dir=str(host.folder or ""),
    )


def counted(beat: Heartbeat, worker: Interception) -> Heartbeat:
    """The heartbeat, with who has answered the calls so far, and why tuning is off if it is."""
    states = worker.states
    passed = sum((Counter(dict(i.passed)) for i in worker.interceptors), Counter[str]())
    return beat.but(
        mode=worker.settings.mode,
        problem=worker.board.off,
        refusal=worker.refusal,
        faults=dict(worker.board.faults.counts),
        calls=sum(passed.values()) + sum(state.calls for state in states),
        engine_calls=sum(state.engine_calls for state in states),
        fallbacks=dict(sum((Counter(dict(state.fallbacks)) for state in states), passed)),
    )


def log_refusal(beat: Heartbeat, model: ModelStore) -> None:
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {beat.process.pid} {beat.problem}"
    with open(model.log_file(beat.target), "a", opener=partial(os.open, mode=0o600)) as file:
        print(line, file=file)


def refused(
    beat: Heartbeat, interceptors: Sequence[Interceptor], recorders: Recorders, replaced: bool
) -> Heartbeat:
    """The heartbeat, with why no engine can answer most of its calls, however long one waits."""
    blocked: Counter[Refusal] = Counter()
    for interceptor in interceptors:
        passed = dict(interceptor.passed)
        if interceptor.stepper and sum(passed.values()) == 1:
            continue  # it may be a first token, whose steps are yet to come
        for why, calls in passed.items():
            blocked[interceptor.refusal(why)] += calls
    for recorder in recorders.all:
        if recorder.obstacle:
            blocked[recorder.obstacle] += recorder.state.calls
    lasting = [i.refusal(reason) for i in interceptors if (reason := i.watch.lasting)]
    if replaced:
        found = _REPLACED
    elif len(lasting) == len(interceptors):
        found = lasting[0]
    elif sum(blocked.values()) > beat.calls / 2:
        found = blocked.most_common(1)[0][0]
    else:
        return beat
    sentence = replace(found, what=f"{found.what[0].upper()}{found.what[1:]}.")
    return beat.but(problem=f"Not tuned: {found.what}. {found.remedy}", refusal=sentence)
