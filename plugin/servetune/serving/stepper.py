"""Hands the decoding steps among a model's calls to the interceptor of its `DecodingStep`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from servetune.model.decoding import DecodingStep, Fit, agrees, outputs_of
from servetune.serving.switchboard import Switchboard

if TYPE_CHECKING:
    from servetune.serving.interceptor import Interceptor


class _Proved(NamedTuple):
    """A way of calling the model for which the step gives the same."""

    fit: Fit
    result: type
    keys: tuple[str, ...]


class Stepper:
    def __init__(
        self,
        step: DecodingStep,
        interceptor: Interceptor,
        encoder: Interceptor | None,
        board: Switchboard,
    ) -> None:
        """The `encoder` is installed only once the model is seen to generate."""
        self._step, self._interceptor, self._board = step, interceptor, board
        self._encoder, self._closed = encoder, False
        self._ways: dict[frozenset[str], _Proved | None] = {}
        """By the keywords of a call, and the parts that it has."""
        self._steps = self._others = 0

    @property
    def steps_a_sequence(self) -> float:
        """Each has one call that is no step: its first."""
        return self._steps / max(1, self._others)

    def close(self) -> None:
        self._closed = True
        if self._encoder:
            self._encoder.remove()

    def answer(self, forward: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
        """The model's result, or None if the call is no step or could not be made as one."""
        found = None
        if not torch.is_grad_enabled() and not torch._C._get_tracing_state():
            with self._board.faults.border("reading a decoding step"):
                found = self._step.arguments(kwargs)
        if found is None:
            self._others += kwargs.get(self._step.cache_name) is not None
            return None
        arguments, cache = found
        way = frozenset((*kwargs, *arguments))
        self._steps += 1
        if way not in self._ways:
            unchanged = self._interceptor.watch.check() is None
            return self._prove(way, forward, kwargs, arguments, cache) if unchanged else None
        proved = self._ways[way]
        return proved and self._run(proved, forward, kwargs, arguments, cache)

    def _run(
        self,
        proved: _Proved,
        forward: Callable[..., Any],
        kwargs: Mapping[str, Any],
        arguments: Mapping[str, Any],
        cache: Any,
    ) -> Any:
        """By an engine, or else by the model. None if the call is still to be made."""
        try:
            call = proved.fit(arguments)
        except Exception:  # noqa: BLE001 - the call itself shows whether that is its own fault
            return None
        own: list[Any] = []

        def original(**_: object) -> dict[str, Tensor]:
            """The call as it came: with a padded cache, the model would round otherwise."""
            own.append(forward(**kwargs))
            return outputs_of(own[0], cache)

        try:
            answer = self._interceptor.answer(original, (), call)
        except Exception as error:
            if not own:
                raise
            self._board.faults.note("reading a decoding step", error)
        if own:
            return own[0]
        with self._board.faults.border("extending a cache"):
            fields = self._fields(answer["logits"], kwargs, arguments)
            result = proved.result(**{key: fields[key] for key in proved.keys})
            self._step.extend(cache, call, answer["cache"])
            return result
        return None

    def _fields(
        self, logits: object, kwargs: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> dict[str, Any]:
        """All that a step's result may hold."""
        caches = dict.fromkeys(("cache", "past_key_values"), kwargs[self._step.cache_name])
        return caches | {"logits": logits, "encoder_last_hidden_state": arguments.get("encoded")}

    def _prove(
        self,
        way: frozenset[str],
        forward: Callable[..., Any],
        kwargs: Mapping[str, Any],
        arguments: Mapping[str, Any],
        cache: Any,
    ) -> Any:
        """Make the call itself, and see whether the step would have done just the same."""
        ours = None
        with contextlib.suppress(Exception):  # the call itself shows whether that is its own fault
            fit = self._step.fit_for(arguments)
            ours = self._step(**fit(arguments))
        result = forward(**kwargs)
        self._ways[way] = None
        with self._board.faults.border("proving a decoding step"):
            fields = self._fields(result.logits, kwargs, arguments)
            known = ours and all(fields.get(key) is value for key, value in result.items())
            if ours and known and agrees(ours, outputs_of(result, cache)):
                self._ways[way] = _Proved(fit, type(result), tuple(result))
                if self._encoder:
                    self._encoder.install()
                if self._closed:  # by another thread, meanwhile
                    self.close()
        return result
