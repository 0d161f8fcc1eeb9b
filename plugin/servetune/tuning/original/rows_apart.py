"""Whether the original may answer a few rows of a batch by themselves, and what that costs."""

from __future__ import annotations

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from servetune.model.answers import some_rows
from servetune.tuning.original.module import reproduces
from servetune.tuning.original.samples import Samples

_BATCHES = 3
_STALL = 0.5  # seconds more than the whole batch takes


def row_cost(samples: Samples) -> float | None:
    """One row's share of the time of a usual batch. None if rows may not be taken apart.

    That is so if an answer depends on the other rows, or a new size of batch makes it compile.
    """
    batches = [call for call in samples.calls if len(call.hashes) > 1]
    if not (batches and samples.outputs.batched):
        return None
    batches = [call for call in batches if call.outputs] or batches
    batches.sort(key=lambda call: len(call.hashes))
    try:
        usual = samples.on_device(batches[len(batches) // 2].inputs)
        whole = min(_seconds(samples, usual) for _ in range(2))
        first = [_seconds(samples, some_rows(usual, rows)) for rows in ([0], [0, 1])]
        if max(first) > whole + _STALL:
            return None
        for index in range(_BATCHES):
            call = batches[index * (len(batches) - 1) // (_BATCHES - 1)]
            for rows in ([0], [len(call.hashes) - 1], [1, 0]):
                expected = some_rows(samples.reference(call), rows)
                if not reproduces(expected, samples.original(some_rows(call.inputs, rows))):
                    return None
        return min(1.0, _seconds(samples, some_rows(usual, [0])) / max(whole, 1e-9))
    except Exception:  # noqa: BLE001 - a module may refuse a size in any way
        return None


def _seconds(samples: Samples, inputs: Sequence[Tensor]) -> float:
    """Of this thread, which other work on the machine does not add to."""
    started, device = time.thread_time(), samples.original.device
    samples.original.as_served(inputs)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.thread_time() - started
