"""A decoding step of a transformers model as a pure function of tensors, so that it can be tuned.

`generate` itself is never touched. Its beams, sampling, stopping rules and streamers work on the
scores and the cache as they always did.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from servetune.model.compiled import COMPILED_CALL
from servetune.model.discovery import device_of

SUFFIX = ".generate"

_MOST_WEIGHTS = 10**9
_Pairs = Sequence[Sequence[Tensor]]
"""For each layer, its keys and its values."""


class _Names(NamedTuple):
    """What a model calls the decoder's inputs."""

    tokens: str
    mask: str
    positions: str


_DECODER_ONLY = _Names("input_ids", "attention_mask", "position_ids")
_WITH_ENCODER = _Names(*(f"decoder_{name}" for name in _DECODER_ONLY))


def decoding_steps(modules: Mapping[str, nn.Module]) -> dict[str, DecodingStep]:
    """By their own paths, for those of the modules whose steps can be tuned."""
    return {path + SUFFIX: DecodingStep(one) for path, one in modules.items() if _generates(one)}


def _generates(module: nn.Module) -> bool:
    """Only the library's own classes are known to keep all their state in the cache."""
    if not type(module).__module__.startswith("transformers.") or not hasattr(module, "generate"):
        return False
    if not hasattr(sys.modules.get("transformers.cache_utils"), "DynamicLayer"):
        return False
    plain = not {"forward", COMPILED_CALL} & vars(module).keys()
    small = sum(weight.numel() for weight in module.parameters()) <= _MOST_WEIGHTS
    return plain and small and device_of([module]).type == "cpu"


class DecodingStep(nn.Module):
    """One new token for each row. It gives the scores, and what the cache gains."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False
        self._names = _WITH_ENCODER if model.config.is_encoder_decoder else _DECODER_ONLY
        declared = inspect.signature(type(model).forward).parameters
        self.cache_name = "cache" if "cache" in declared else "past_key_values"  # by the release

    def forward(
        self,
        tokens: Tensor,
        past: _Pairs,
        past_mask: Tensor | None = None,
        positions: Tensor | None = None,
        encoded: Tensor | None = None,
        encoder_mask: Tensor | None = None,
        cross: _Pairs = (),
    ) -> dict[str, Tensor]:
        from transformers.cache_utils import EncoderDecoderCache
        from transformers.modeling_outputs import BaseModelOutput

        own = _cache_of(past)
        given: dict[str, Any] = {self._names.tokens: tokens, self.cache_name: own}
        if past_mask is not None:  # so that the mask has the cache's own axis
            newest = torch.ones_like(tokens, dtype=past_mask.dtype)
            given[self._names.mask] = torch.cat([past_mask, newest], 1)
        if positions is not None:
            given[self._names.positions] = positions
        if encoded is not None:
            given[self.cache_name] = EncoderDecoderCache(own, _cache_of(cross))
            given["encoder_outputs"] = BaseModelOutput(last_hidden_state=encoded)
            given["attention_mask"] = encoder_mask
        # Past whatever stands in for the instance's own `forward`.
        result = type(self.model).forward(self.model, **given, use_cache=True, return_dict=True)
        return {"logits": result.logits, "cache": newest_of(own)}

    def arguments(self, kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], Any] | None:
        """Its own, for a call of the model that is such a step, and the cache that is to grow."""
        rest = {name: value for name, value in kwargs.items() if value is not None}
        own = cache = rest.pop(self.cache_name, None)
        tokens, mask, positions = (rest.pop(name, None) for name in self._names)
        found: dict[str, Any] = {"tokens": tokens, "positions": positions}
        if self._names is _WITH_ENCODER:
            encoder = rest.pop("encoder_outputs", None)
            if not (_is(cache, "EncoderDecoderCache") and isinstance(encoder, dict)):
                return None
            own, cross = cache.self_attention_cache, _pairs(cache.cross_attention_cache)
            is_ready = cross and all(map(cache.is_updated.get, range(len(cross))))
            if not is_ready or list(encoder) != ["last_hidden_state"]:
                return None
            encoded = encoder["last_hidden_state"]
            found |= {"encoded": encoded, "cross": cross}
            found["encoder_mask"] = rest.pop("attention_mask", _ones(*encoded.shape[:2]))
        past = found["past"] = _pairs(own)
        if not (past and isinstance(tokens, Tensor) and tokens.shape[1:] == (1,)):
            return None
        length = past[0][0].shape[2]
        if mask is not None:
            if mask.shape[1:] != (length + 1,) or not (mask[:, -1] == 1).all():
                return None
            found["past_mask"] = mask[:, :-1].contiguous()
        elif self._names is _DECODER_ONLY:
            found["past_mask"] = _ones(len(tokens), length)
        if "cache_position" in rest and rest.pop("cache_position").tolist() != [length]:
            return None
        asked = rest.pop("use_cache", None), rest.pop("return_dict", None)
        keeps = type(rest.pop("logits_to_keep", 0)) is int
        if asked != (True, True) or not keeps or any(not _is_off(*item) for item in rest.items()):
            return None
        return {name: value for name, value in found.items() if value is not None}, own

    def following(self, call: Mapping[str, Any], gained: Tensor, tokens: Tensor) -> dict[str, Any]:
        """The arguments of the step after `call`, which gave the `gained` cache."""
        cache = _cache_of(call["past"])
        extend(cache, gained)
        after = {**call, "tokens": tokens, "past": _pairs(cache)}
        if (mask := call.get("past_mask")) is not None:
            after["past_mask"] = torch.cat([mask, torch.ones_like(tokens, dtype=mask.dtype)], 1)
        if "positions" in call:
            after["positions"] = call["positions"] + 1
        return after

    @property
    def ends(self) -> set[int]:
        """The tokens that end a sequence."""
        ends = self.model.generation_config.eos_token_id
        return set(ends if isinstance(ends, (list, tuple)) else [ends])


def _ones(rows: int, length: int) -> Tensor:
    """`generate` drops a mask that hides nothing. With one in its place, one engine serves all."""
    return torch.ones(rows, length, dtype=torch.int64)


def _is_off(name: str, value: object) -> bool:
    return name.startswith("output_") and value is False


def _is(value: object, name: str) -> bool:
    return type(value) is getattr(sys.modules["transformers.cache_utils"], name)


def _pairs(cache: Any) -> _Pairs:
    """None, unless it is a plain cache whose every layer holds something of one shape."""
    if not _is(cache, "DynamicCache") or getattr(cache, "offloading", False):
        return ()
    if not all(_is(layer, "DynamicLayer") and layer.keys is not None for layer in cache.layers):
        return ()
    pairs = tuple([(layer.keys, layer.values) for layer in cache.layers])
    shapes = {tensor.shape for pair in pairs for tensor in pair}
    return pairs if len(shapes) == 1 and len(shape := shapes.pop()) == 4 and shape[2] else ()


def _cache_of(pairs: _Pairs) -> Any:
    """It shares their memory, which a cache never writes to."""
    from transformers.cache_utils import DynamicCache

    cache: Any = DynamicCache()
    for index, (keys, values) in enumerate(pairs):
        cache.update(keys[:, :, :1], values[:, :, :1], index)
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache


def newest_of(cache: Any) -> Tensor:
    """By row, then each layer's key and value, then head and feature."""
    tensors = (tensor for layer in cache.layers for tensor in (layer.keys, layer.values))
    return torch.stack([tensor[:, :, -1] for tensor in tensors], 1)


def extend(cache: Any, gained: Tensor) -> None:
    """The inverse of `newest_of`."""
    entries = gained.unsqueeze(3).unbind(1)
    for index in range(len(entries) // 2):
        cache.update(entries[2 * index], entries[2 * index + 1], index)
