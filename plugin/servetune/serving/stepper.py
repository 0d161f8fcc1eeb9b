"""Hands the decoding steps among a model's calls to the interceptor of its `DecodingStep`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from servetune.model.decoding import DecodingStep, extend, newest_of
from servetune.serving.switchboard import Switchboard

if TYPE_CHECKING:
    from servetune.serving.interceptor import Interceptor


class Stepper:
    def __init__(self, step: DecodingStep, interceptor: Interceptor, board: Switchboard) -> None:
        self._step, self._interceptor, self._board = step, interceptor, board
        self._results: dict[frozenset[str], tuple[type, tuple[str, ...]] | None] = {}
        """By the keywords of a call: the class and keys of its result, if the step gives that."""
        self._steps = self._others = 0

    @property
    def steps_a_sequence(self) -> float:
        """Each has one call that is no step: its first."""
        return self._steps / max(1, self._others)

    def answer(self, forward: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
        """The model's result, or None if the call is no step."""
        found = None
        if not torch.is_grad_enabled() and not torch._C._get_tracing_state():
            with self._board.faults.border("reading a decoding step"):
                found = self._step.arguments(kwargs)
        if found is None:
            self._others += kwargs.get(self._step.cache_name) is not None
            return None
        (arguments, cache), way = found, frozenset(kwargs)
        self._steps += 1
        if way not in self._results:
            unchanged = self._interceptor.watch.check() is None
            return self._prove(way, forward, kwargs, arguments, cache) if unchanged else None
        if (result := self._results[way]) is None:
            return None
        answer = self._interceptor(**arguments)
        extend(cache, answer["cache"])
        fields = self._fields(answer["logits"], kwargs, arguments)
        return result[0](**{key: fields[key] for key in result[1]})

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
            ours = self._step(**arguments)
        result = forward(**kwargs)
        self._results[way] = None
        with self._board.faults.border("proving a decoding step"):
            fields = self._fields(result.logits, kwargs, arguments)
            if ours and all(fields.get(key) is value for key, value in result.items()):
                pairs = (ours["logits"], result.logits), (ours["cache"], newest_of(cache))
                if all(a.shape == b.shape and a.allclose(b, 1e-4, 1e-4) for a, b in pairs):
                    self._results[way] = type(result), tuple(result)
        return result
