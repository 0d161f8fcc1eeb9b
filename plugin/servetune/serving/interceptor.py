"""Stands in for a module's `forward`. This is the hot path."""

from __future__ import annotations

import functools
import math
import operator
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from servetune.backends.runner import IN_REQUEST, Declined
from servetune.errors import Refusal
from servetune.model import structure
from servetune.model.compiled import COMPILED_CALL, served_forward
from servetune.model.discovery import unwrapped
from servetune.model.structure import build, flatten, flatten_call
from servetune.model.twins import autocast_of
from servetune.model.watch import REMEDIES, Watch
from servetune.serving.close_calls import CloseCalls, with_close_rows
from servetune.serving.gradients import differentiable
from servetune.serving.plain_copies import keep_out
from servetune.serving.signature_state import Capture, Live, SignatureState, capture, copies
from servetune.serving.stepper import Stepper
from servetune.serving.stopwatch import Lap
from servetune.serving.switchboard import Request, Switchboard
from servetune.traffic.drift import CLOSE_CALL
from servetune.traffic.layout import Shapes
from servetune.traffic.signature import Signature

ENGINE_ERROR = "engine error"
NO_ENGINE = "no engine"
MAX_SIGNATURES = 32

_GRADIENTS = "the handler needs gradients of the module's inputs"
_TENSORS_ONLY = "Name a part of it that takes only tensors and constants in servetune.modules."
_STEPS_ONLY = (
    "Steps are tuned for transformers' own models of up to a billion weights with the default "
    "cache. For larger ones, use a server made for them, such as vLLM."
)
_MOST_FAVOURED = 20  # an odd call is at most this much more likely to get a shadow check
_MISS_WEIGHT = 16  # a call that was turned away is this much more likely to be recorded


class _Miss(NamedTuple):
    """A call that is left to the original."""

    state: SignatureState
    reason: str
    inputs: list[Tensor]
    """Copies, if the call is to be recorded: the original may change its arguments."""
    draw: float
    weight: float
    result: Any = None
    """If the original has answered the close rows of a batch, and the engine the others."""


class Interceptor:
    def __init__(
        self, path: str, module: nn.Module, watch: Watch, device: torch.device, board: Switchboard
    ) -> None:
        self._forward, self.patched = served_forward(module), vars(module).get("forward")
        functools.update_wrapper(self, self._forward, updated=())
        self.path, self.module, self.watch = path, module, watch
        self._device, self._device_type, self._board = device, device.type, board
        self._checks_late = device.type == "cuda"
        """Whether the module is checked while the engine runs, when that costs no time."""
        self._changed: str | None = None
        self._parameters = list(module.parameters())
        self._random = Random().random  # the handler's own random numbers stay as they were
        self.states: dict[object, SignatureState] = {}
        """By structure and autocast state."""
        self.passed: defaultdict[str, int] = defaultdict(int)
        """Calls that were given no signature, by reason."""
        self._remedies = dict(REMEDIES)
        self.stepper: Stepper | None = None
        self.is_child = False
        """Of a root. It then leaves alone the calls that the root's own `forward` makes."""

    def forked(self) -> None:
        """Start afresh in the child, but for how the module was at first."""
        self.states, self.passed, self._random = {}, defaultdict(int), Random().random
        self.watch.forked()

    def install(self) -> None:
        keep_out(Interceptor)
        if vars(self.module).get("forward") is not self:
            vars(self.module)["forward"] = self
            self._compiled_call = vars(self.module).pop(COMPILED_CALL, None)

    def remove(self) -> None:
        """Whatever has been put around it since stays, and reaches the original through it."""
        if self.stepper:
            self.stepper.close()
        if vars(self.module).get("forward") is self:
            vars(self.module)["forward"] = self._forward
            if self.patched is None:
                del vars(self.module)["forward"]
            if self._compiled_call:
                vars(self.module)[COMPILED_CALL] = self._compiled_call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_forward"), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """For a class that copies its attributes in a way of its own."""
        if self.patched is not None:
            return operator.getitem, ([self.patched], 0)
        return getattr, (self.module, "forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (self.is_child and self.watch.is_running()):
            return self._forward(*args, **kwargs)
        board = self._board
        stepper = None if args or board.off or board.own.get(board.shared).bypass else self.stepper
        if stepper and (result := stepper.answer(self._forward, kwargs)) is not None:
            return result
        return self.answer(self._forward, args, kwargs)

    def answer(self, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """An engine's result, or else that of `original`."""
        board = self._board
        request = board.own.get(board.shared)
        if board.take_turns:
            with IN_REQUEST:
                return self._answer(request, original, args, kwargs)
        if request.laps is None:
            return self._answer(request, original, args, kwargs)
        call, started = replace(request), time.perf_counter()
        result = self._answer(call, original, args, kwargs)
        with board.faults.border("timing"):
            if self._may_read():
                self._synchronize()
        request.laps.append(Lap(self.path, started, time.perf_counter() - started, call.speedup))
        return result

    def _may_read(self) -> bool:
        """False while the handler captures a CUDA graph, when no value can be read."""
        return not (self._checks_late and torch.cuda.is_current_stream_capturing())

    def _synchronize(self) -> None:
        if self._checks_late:
            torch.cuda.current_stream(self._device).synchronize()

    def _answer(
        self, request: Request, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        miss = None
        try:
            tensors: list[Tensor] = []
            state = None if request.bypass else self._state(args, kwargs, tensors)
            if state is not None:
                result = self._route(request, state, tensors)
                if type(result) is not _Miss:
                    return result
                miss = result
            if wake := self._board.wake:
                wake()
        except Exception as error:  # noqa: BLE001 - tuning never fails a request
            self._board.faults.note("routing", error)

        result = original(*args, **kwargs) if miss is None or miss.result is None else miss.result

        if miss is not None:
            miss.state.engine_errors += miss.reason is ENGINE_ERROR
            if miss.weight and (miss.inputs or miss.state.decisions):
                with self._board.faults.border("recording"):
                    self._record(miss, tensors, result)
        return result

    def _record(self, miss: _Miss, tensors: list[Tensor], result: Any) -> None:
        state, inputs, weight = miss.state, miss.inputs, miss.weight
        outputs: list[Tensor] = []
        node = flatten(result, outputs)
        if (decisions := state.decisions) and decisions.suits(outputs) and self._may_read():
            fetched = decisions.fetch(tensors, outputs)
            self._synchronize()
            weight *= state.weigh(decisions.read(fetched))
            if not inputs and state.has_room and state.wants(miss.draw, weight):
                inputs = copies(tensors)  # if the module changed them, no engine will be built
        if inputs and miss.reason is CLOSE_CALL:
            # The gate takes answered calls first, and these are no fair sample.
            state.keep(capture(inputs, [], None, miss.draw)._replace(weight=weight))
        elif inputs:
            state.keep(capture(inputs, copies(outputs), node, miss.draw)._replace(weight=weight))

    def _state(
        self, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> SignatureState | None:
        if torch._C._get_tracing_state():
            return None
        state: SignatureState | str | None = self._board.off
        if state is None and (self._changed or not self._checks_late):
            state = self._check()
        if state is None:
            key = flatten_call(args, kwargs, tensors), autocast_of(self._device_type)
            state = self.states.get(key) or self._open(*key)
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                state = self._refuse(_GRADIENTS, "Call it under torch.no_grad(), if it needs none.")
        if isinstance(state, str):
            self.passed[state] += 1
            return None
        return state

    def _check(self) -> str | None:
        reason = self._changed = self.watch.check()
        return reason

    def _refuse(self, reason: str, remedy: str) -> str:
        self._remedies[reason] = remedy
        return reason

    def refusal(self, reason: str) -> Refusal:
        remedy = self._remedies.get(reason, "Set it once, in initialize.")  # it names an attribute
        return Refusal("module", reason, remedy, self.path)

    def _open(
        self, arguments: structure.Node, autocast: torch.dtype | None
    ) -> SignatureState | str:
        leaves = [leaf for _, leaf in structure.leaves(arguments)]
        devices = {leaf[3] for leaf in leaves if leaf[0] == structure.TENSOR}
        if (kind := structure.opaque(arguments)) and kind.endswith("Cache"):
            reason = f"a call with a {kind} that is no decoding step of one token"
            return self._refuse(reason, _STEPS_ONLY)
        if kind:
            reason = f"the module is called with a {kind}, which is no tensor or constant"
            return self._refuse(reason, _TENSORS_ONLY)
        if not devices:
            return self._refuse("the module is called with no tensor", _TENSORS_ONLY)
        if devices != {self._device}:
            reason = "the module's inputs are not all on its own device"
            return self._refuse(reason, f"Move them to {self._device} before the call.")
        if len(self.states) >= MAX_SIGNATURES:
            reason = f"the module is called in more than {MAX_SIGNATURES} different ways"
            return self._refuse(reason, "Pass the values that vary as tensors.")
        inner = unwrapped(self.module)
        signature = Signature(
            module=self.path,
            arguments=structure.describe(arguments),
            names=structure.input_names(
                arguments, self._forward if inner is self.module else inner.forward
            ),
            autocast=autocast and structure.dtype_name(autocast),
        )
        close_calls = CloseCalls(share) if (share := self._board.close_calls) else None
        state = SignatureState(signature, arguments, self._forward, self.watch, close_calls)
        return self.states.setdefault((arguments, autocast), state)

    def _route(self, request: Request, state: SignatureState, tensors: list[Tensor]) -> Any:
        """The engine's result, or a `_Miss`."""
        shapes = tuple([tensor.shape for tensor in tensors])
        state.calls += 1
        state.counts[shapes] += 1
        draw = self._random()
        wanted = draw >= state.least_draw or state.counts[shapes] == 1
        live, reason, weight, mended = state.live, NO_ENGINE, 1.0, None
        if live is not None:
            try:
                result = self._serve(state, live, tensors, shapes, draw, wanted)
            except Declined as declined:
                reason = declined.args[0]
                if reason is CLOSE_CALL:
                    mended = declined.args[1]
                else:
                    forced = state.forced_misses > 0
                    draw, weight = (math.inf, 1.0) if forced else (draw, _MISS_WEIGHT)
                    state.forced_misses -= 1
                    wanted = wanted or state.wants(draw, weight)
            except Exception as error:  # noqa: BLE001 - tuning never fails a request
                reason = ENGINE_ERROR
                self._board.faults.note("running the engine", error)
            else:
                state.engine_calls += 1
                if request.laps is not None:
                    request.speedup = live.loaded.route.speedup or 1.0
                if announce := request.announce:
                    announce(live.engine)
                return result
        if self._checks_late and (changed := self._check()):
            state.fallbacks[changed] += 1
            return _Miss(state, changed, [], draw, 0.0)  # its answer would mislead the builder
        state.fallbacks[reason] += 1
        if live and mended is not None and request.announce:
            request.announce(live.engine)
        wanted = (wanted or not state.probes) and state.has_room
        return _Miss(state, reason, copies(tensors) if wanted else [], draw, weight, mended)

    def _serve(
        self,
        state: SignatureState,
        live: Live,
        inputs: list[Tensor],
        shapes: Shapes,
        draw: float,
        wanted: bool,
    ) -> Any:
        """Raises Declined."""
        decisions = live.loaded.decisions
        shadow_draw, shadow_share = self._random(), state.shadow_share
        sample: Capture | None = None
        shadow: Capture | None = None

        def deliver(outputs: list[Tensor]) -> tuple[Any, list[Tensor], Any]:
            """On a GPU this is done while the engine runs."""
            nonlocal sample, shadow
            if self._checks_late and (changed := self._check()):
                raise Declined(changed)
            if wanted and state.has_room:
                sample = capture(copies(inputs), [], None, draw)
            if shadow_draw < shadow_share:
                shadow = capture(copies(inputs), copies(outputs))
            fetched = decisions.fetch(inputs, outputs) if decisions else None
            return self._result(state, live, inputs, outputs), outputs, fetched

        result, outputs, fetched = live.loaded.run(inputs, shapes, deliver)
        seen, weight = None, 1.0
        if fetched:
            seen = decisions.read(fetched)
            if state.close_calls and state.close_calls.takes(seen.clearance):
                raise Declined(CLOSE_CALL, self._mended(state, live, inputs, outputs, fetched))
            weight = state.weigh(seen)
        if weight > 1 and (sample or (state.has_room and state.wants(draw, weight))):
            sample = (sample or capture(copies(inputs), [], None, draw))._replace(weight=weight)
        if shadow_share <= shadow_draw < shadow_share * _MOST_FAVOURED:
            oddness = state.oddness(shapes, seen, weight)
            if shadow_draw < shadow_share * oddness:
                shadow = capture(copies(inputs), copies(outputs))._replace(weight=oddness)
        if sample:
            state.keep(sample)
        if shadow:
            state.shadows.append((live, shadow))
        return result

    def _result(
        self, state: SignatureState, live: Live, inputs: list[Tensor], outputs: list[Tensor]
    ) -> Any:
        if torch.is_grad_enabled():
            kept = copies(inputs)
            outputs = differentiable(outputs, self._parameters, lambda: state.replay(kept)[1])
        return build(live.result, iter(outputs))

    def _mended(
        self,
        state: SignatureState,
        live: Live,
        inputs: list[Tensor],
        outputs: list[Tensor],
        fetched: list[Tensor | None],
    ) -> Any:
        """A close call's result with the original's close rows. None if it must go whole."""
        with self._board.faults.border("answering close rows"):
            if live.loaded.route.rows_apart:
                decisions = live.loaded.decisions
                if mended := with_close_rows(state.replay, decisions, inputs, outputs, fetched):
                    return self._result(state, live, inputs, mended)
        return None
