"""The calls that a root makes to its descendants, found by replaying its samples."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from servetune.data import digest
from servetune.errors import one_line
from servetune.model import structure
from servetune.model.discovery import weights
from servetune.model.twins import Twin, autocast_of
from servetune.policy import Job
from servetune.traffic.layout import Shapes
from servetune.traffic.reservoir import Entry
from servetune.traffic.rows import is_batched
from servetune.traffic.signature import Signature
from servetune.tuning.calibration import holdout
from servetune.tuning.judging.race import draw_calls
from servetune.tuning.original.module import Original
from servetune.tuning.original.recording import Recording, screened
from servetune.tuning.original.samples import Call, Samples

_TIMED, _LAPS = 3, 3
_REPLAYED = 256
_FEWEST_REPLAYED = 16
_SECONDS = 30.0
_MOST_WAYS = 2  # of calling one part

log = logging.getLogger("servetune")


def _replay(
    root: Original, inputs: Sequence[Tensor], paths: Collection[str], around: Callable[..., Any]
) -> None:
    """As in a `Twin`, `around` gets each call of these descendants. The root's path is empty."""
    forward = functools.partial(around, "", Twin(root.module, paths, around).forward)
    with contextlib.suppress(Exception):  # a module may reject a call in any way
        root.through(forward, inputs)


def _descendants(module: nn.Module, path: str = "") -> Iterator[str]:
    """Those with weights. TorchScript calls its own past any stand-in."""
    if not isinstance(module, torch.jit.ScriptModule):
        for name, child in module.named_children():
            if weights(child):
                yield f"{path}{name}"
                yield from _descendants(child, f"{path}{name}.")


def time_shares(samples: Recording) -> dict[str, float]:
    """For each descendant that is called, its share of the root's time."""
    paths, calls = list(_descendants(samples.original.module)), draw_calls(samples, _TIMED)
    spent, device = Counter[str](), samples.original.device

    def timed(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter_ns()
        result = forward(*args, **kwargs)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        laps[-1][path] += time.perf_counter_ns() - started
        return result

    for inputs in calls:
        laps: list[Counter[str]] = []
        for _ in range(_LAPS):
            laps.append(Counter())
            _replay(samples.original, inputs, paths, timed)
        spent += functools.reduce(operator.and_, laps)  # the least: noise only adds time
    whole = spent.pop("", 0)
    return {path: own / whole for path, own in spent.items()} if whole else {}


class Replayed(Recording):
    """One way in which the root calls a part. Only calibration's calls of the root calibrate it."""

    def __init__(self, original: Original, calls: list[Call], spent: set[Call], job: Job) -> None:
        self._settings = job.settings
        sound, self.screen = screened(calls)
        Samples.__init__(self, original, sound, job.settings.max_sample_bytes // 4)
        original.prove_pure([call.inputs for call in sound[:2]])
        assert original.result is not None
        found = self.describe_outputs(structure.output_names(original.result), {})
        self.outputs = found.but(structure=structure.structure_id(original.result))
        for call in sound:
            call.hashes = self.hashes(call.inputs)
        self._spent = {key for call in sound if call in spent for key in call.hashes}

    def holds_out(self, row: int) -> bool:
        return row not in self._spent

    def refresh(self) -> None:
        """None come later."""

    def mix(self) -> dict[Shapes, float]:
        return dict(Counter(call.shapes for call in self.calls))


def replay_parts(samples: Recording, paths: Collection[str], job: Job) -> dict[str, list[Replayed]]:
    """By path, each way of calling it. One that is not a function of tensors is left out."""
    root = samples.original
    ways: dict[str, dict[Any, list[Call]]] = {path: defaultdict(list) for path in paths}
    spent: set[Call] = set()
    room, calibrates = int(job.settings.max_sample_bytes), False

    def record(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal room
        if not path:
            return forward(*args, **kwargs)
        tensors: list[Tensor] = []
        key = structure.flatten_call(args, kwargs, tensors), autocast_of(root.device.type)
        calls = ways[path][key]
        if tensors and all(tensor.numel() for tensor in tensors):
            calls.append(call := _call(tensors, len(calls)))
            spent.update([call] if calibrates else [])
            room -= call.entry.size
        return forward(*args, **kwargs)

    deadline = time.process_time() + _SECONDS
    for count, (inputs, calibrates) in enumerate(_root_calls(samples)):  # noqa: B007 - `record`
        late = time.process_time() > deadline and count >= _FEWEST_REPLAYED
        if late or (room <= 0 and count >= 4):
            break
        _replay(root, inputs, paths, record)

    found = {}
    for path, calls_by_key in ways.items():
        usable = (calls and not structure.opaque(key[0]) for key, calls in calls_by_key.items())
        if 0 < len(calls_by_key) <= _MOST_WAYS and all(usable):
            try:
                found[path] = [
                    Replayed(_original(root, path, *key), calls, spent, job)
                    for key, calls in calls_by_key.items()
                ]
            except Exception as error:  # noqa: BLE001 - out of its root, it may fail in any way
                log.info("%s is no part: %s", path, one_line(error))
    return found


def _root_calls(samples: Recording) -> Iterator[tuple[Sequence[Tensor], bool]]:
    """In turn one to calibrate on, and one of the others, of which the extreme sizes come first."""
    rows = holdout.calibration_rows(samples)
    own = ((holdout.take(call, some, fixed=True), True) for call, some in rows)
    by_size = sorted(samples.calls, key=lambda call: sum(map(math.prod, call.shapes)))
    rarest = sorted(samples.calls, key=lambda call: -call.entry.boost)
    calls = dict.fromkeys([by_size[-1], by_size[0], *rarest])
    turns = itertools.zip_longest(own, ((call.inputs, False) for call in calls))
    return itertools.islice(filter(None, itertools.chain.from_iterable(turns)), _REPLAYED)


def _call(tensors: Sequence[Tensor], number: int) -> Call:
    inputs = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    batched = is_batched(tensor.shape for tensor in inputs)
    rows = next(len(tensor) for tensor in inputs if tensor.ndim) if batched else 1
    size = sum(tensor.nbytes for tensor in inputs)
    return Call(Entry(digest(number), "", rows, rows, size, 0.0, 0.0), inputs)


def _original(
    root: Original, path: str, arguments: structure.Node, autocast: torch.dtype | None
) -> Original:
    module = root.module.get_submodule(path)
    signature = Signature(
        module=f"{root.signature.module}.{path}",
        arguments=structure.describe(arguments),
        names=structure.input_names(arguments, module.forward),
        autocast=autocast and structure.dtype_name(autocast),
    )
    return Original(module, signature, root.device)
