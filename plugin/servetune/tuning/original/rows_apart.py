"""Whether the original may answer a few rows of a batch by themselves, and what that costs."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from servetune.model.answers import some_rows
from servetune.model.decisions import Decisions
from servetune.tuning.original.module import reproduces
from servetune.tuning.original.samples import Call, RowsApart, Samples

_BATCHES = 3
_STALL = 0.5  # seconds more than the whole batch takes


def try_rows_apart(samples: Samples) -> RowsApart | None:
    """None if an answer depends on the other rows, or a new size of batch may stall a request."""
    batches = [call for call in samples.calls if len(call.hashes) > 1]
    if not (batches and samples.outputs.batched):
        return None
    batches = [call for call in batches if call.outputs] or batches
    batches.sort(key=lambda call: len(call.hashes))
    usual = samples.on_device(batches[len(batches) // 2].inputs)
    one, two = some_rows(usual, [0]), some_rows(usual, [0, 1])
    try:
        if _runs_compiled(samples, usual):
            return None
        whole = _seconds(samples, usual)
        if any(_seconds(samples, few) > whole + _STALL for few in (one, two)):
            return None
        tried = [batches[n * (len(batches) - 1) // (_BATCHES - 1)] for n in range(_BATCHES)]
        changes = _changes(samples, tried)
        cost = min(1.0, _seconds(samples, one) / max(whole, 1e-9))
    except Exception:  # noqa: BLE001 - a module may refuse a size in any way
        return None
    return None if changes is None else RowsApart(cost, changes)


def _changes(samples: Samples, batches: Sequence[Call]) -> dict[str, float] | None:
    decisions, most = Decisions(samples.outputs), dict[str, float]()
    for call in batches:
        for rows in ([0], [len(call.hashes) - 1], [1, 0]):
            inputs = some_rows(call.inputs, rows)
            expected, found = some_rows(samples.reference(call), rows), samples.original(inputs)
            if not reproduces(expected, found):
                return None
            for reading, change in decisions.changes(inputs, expected, found).items():
                most[reading] = max(change, most.get(reading, 0.0))
    return most


def _runs_compiled(samples: Samples, inputs: Sequence[Tensor]) -> bool:
    """Whether `torch.compile` is around the module, a layer of it or any function that it calls."""
    entered, usual = set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_globals.get("__name__")))
    try:
        samples.original.as_served(inputs)
    finally:
        sys.setprofile(usual)
    return "torch._dynamo.eval_frame" in entered


def _seconds(samples: Samples, inputs: Sequence[Tensor]) -> float:
    """Of this thread, which other work on the machine does not add to."""
    started, device = time.thread_time(), samples.original.device
    samples.original.as_served(inputs)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.thread_time() - started
