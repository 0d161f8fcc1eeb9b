"""Stands in for a module's `forward`. This is the hot path."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from servetune.backends.runner import Declined
from servetune.model import structure
from servetune.model.discovery import unwrapped
from servetune.model.structure import build, flatten, flatten_call
from servetune.model.watch import Watch
from servetune.serving.faults import Faults
from servetune.serving.gradients import differentiable
from servetune.serving.lane import Capture, Lane, Live, capture, copies
from servetune.traffic.signature import Signature

ENGINE_ERROR = "engine error"
NO_ENGINE = "no engine"
MAX_SIGNATURES = 32

_MISS_WEIGHT = 16  # a call that was turned away is this much more likely to be recorded


class _Miss(NamedTuple):
    """A call that is left to the original."""

    lane: Lane
    reason: str
    inputs: list[Tensor]
    """Copies, if the call is to be recorded: the original may change its arguments."""
    draw: float


class Switchboard:
    """What all the interceptors of a worker share with its handler."""

    def __init__(self) -> None:
        self.faults = Faults()
        self.off: str | None = None
        """Why every call goes straight to the original."""
        self.bypass = False
        self.announce: Callable[[str], None] | None = None
        """Told the id of an engine that has answered."""


class Interceptor:
    def __init__(self, path: str, module: nn.Module, device: torch.device, board: Switchboard):
        self._forward = module.forward
        functools.update_wrapper(self, self._forward, updated=())
        self.path, self.module, self.watch = path, module, Watch(module)
        self._device, self._device_type, self._board = device, device.type, board
        self._checks_late = device.type == "cuda"
        """Whether the module is checked while the engine runs, when that costs no time."""
        self._changed: str | None = None
        self._parameters = list(module.parameters())
        self._random = Random().random  # the handler's own random numbers stay as they were
        self.lanes: dict[object, Lane] = {}
        """By structure and autocast state."""
        self.passed: defaultdict[str, int] = defaultdict(int)
        """Calls that reached no lane, by reason."""

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_forward"), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy of the module gets its own plain `forward`."""
        return getattr, (self.module, "forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._forward(*args, **kwargs)
        miss = None
        try:
            tensors: list[Tensor] = []
            lane = self._lane(args, kwargs, tensors)
            if lane is not None:
                result = self._route(lane, tensors)
                if type(result) is not _Miss:
                    return result
                miss = result
        except Exception as error:  # noqa: BLE001 - tuning never fails a request
            self._board.faults.note("routing", error)

        result = self._forward(*args, **kwargs)

        if miss is not None:
            miss.lane.engine_errors += miss.reason is ENGINE_ERROR
            if miss.inputs:
                with self._board.faults.border("recording"):
                    outputs: list[Tensor] = []
                    node = flatten(result, outputs)
                    miss.lane.keep(capture(miss.inputs, copies(outputs), node, miss.draw))
        return result

    def _lane(self, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Lane | None:
        board = self._board
        if board.bypass or torch._C._get_tracing_state():
            return None
        lane: Lane | str | None = board.off
        if lane is None and (self._changed or not self._checks_late):
            lane = self._check()
        if lane is None:
            kind = self._device_type
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            key = flatten_call(args, kwargs, tensors), autocast
            lane = self.lanes.get(key) or self._open(*key)
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                lane = "the handler needs gradients of the module's inputs"
        if isinstance(lane, str):
            self.passed[lane] += 1
            return None
        return lane

    def _check(self) -> str | None:
        reason = self._changed = self.watch.check()
        return reason

    def _open(self, arguments: structure.Node, autocast: torch.dtype | None) -> Lane | str:
        leaves = [leaf for _, leaf in structure.leaves(arguments)]
        devices = {leaf[3] for leaf in leaves if leaf[0] == structure.TENSOR}
        if kind := structure.opaque(arguments):
            return f"the module is called with a {kind}, which is no tensor or constant"
        if not devices:
            return "the module is called with no tensor"
        if devices != {self._device}:
            return "the module's inputs are not all on its own device"
        if len(self.lanes) >= MAX_SIGNATURES:
            return f"the module is called in more than {MAX_SIGNATURES} different ways"
        inner = unwrapped(self.module)
        signature = Signature(
            module=self.path,
            arguments=structure.describe(arguments),
            names=structure.input_names(
                arguments, self._forward if inner is self.module else inner.forward
            ),
            autocast=autocast and structure.dtype_name(autocast),
        )
        lane = Lane(signature, arguments, self._forward)
        return self.lanes.setdefault((arguments, autocast), lane)

    def _route(self, lane: Lane, tensors: list[Tensor]) -> Any:
        """The engine's result, or a `_Miss`."""
        shapes = tuple([tensor.shape for tensor in tensors])
        lane.calls += 1
        lane.counts[shapes] += 1
        draw = self._random()
        wanted = draw >= lane.least_draw or lane.counts[shapes] == 1
        live, reason = lane.live, NO_ENGINE
        if live is not None:
            try:
                deliver = functools.partial(
                    self._deliver, lane, live, tensors, draw if wanted else None
                )
                result, sample, shadow = live.loaded.run(tensors, shapes, deliver)
            except Declined as declined:
                reason = declined.args[0]
                draw = math.inf if lane.forced_misses > 0 else draw ** (1 / _MISS_WEIGHT)
                lane.forced_misses -= 1
                wanted = wanted or draw >= lane.least_draw
            except Exception as error:  # noqa: BLE001 - tuning never fails a request
                reason = ENGINE_ERROR
                self._board.faults.note("running the engine", error)
            else:
                if sample:
                    lane.keep(sample)
                if shadow:
                    lane.shadows.append((live, shadow))
                lane.engine_calls += 1
                if announce := self._board.announce:
                    announce(live.engine)
                return result
        if self._checks_late and (changed := self._check()):
            lane.fallbacks[changed] += 1
            return _Miss(lane, changed, [], draw)  # its answer would mislead the builder
        lane.fallbacks[reason] += 1
        if (wanted or not lane.probes) and lane.room > 0 and lane.room_bytes > 0:
            return _Miss(lane, reason, copies(tensors), draw)
        return _Miss(lane, reason, [], draw)

    def _deliver(
        self,
        lane: Lane,
        live: Live,
        inputs: list[Tensor],
        draw: float | None,
        outputs: list[Tensor],
    ) -> tuple[Any, Capture | None, Capture | None]:
        """The result, a sample and a shadow. On a GPU this is done while the engine runs."""
        if self._checks_late and (changed := self._check()):
            raise Declined(changed)
        sample = shadow = None
        if draw is not None and lane.room > 0 and lane.room_bytes > 0:
            sample = capture(copies(inputs), [], None, draw)
        if self._random() < lane.shadow_share:
            shadow = capture(copies(inputs), copies(outputs))
        if torch.is_grad_enabled():
            kept = copies(inputs)
            outputs = differentiable(outputs, self._parameters, lambda: lane.replay(kept)[1])
        return build(live.result, iter(outputs)), sample, shadow
