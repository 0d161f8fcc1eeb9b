"""A decoding step of a transformers model as a pure function of tensors, so that it can be tuned.

`generate` itself is never touched. Its beams, sampling, stopping rules and streamers work on the
scores and the cache as they always did.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Pairs = Sequence[Sequence[Tensor]]
"""For each layer, its keys and its values."""
Fit = Callable[[Mapping[str, Any]], dict[str, Any]]
"""From what `arguments` gives to the step's own."""


class _Names(NamedTuple):
    """What a model calls the decoder's inputs."""

    tokens: str
    mask: str
    positions: str


_DECODER_ONLY = _Names("input_ids", "attention_mask", "position_ids")
_WITH_ENCODER = _Names(*(f"decoder_{name}" for name in _DECODER_ONLY))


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
        past: Pairs,
        past_mask: Tensor | None = None,
        positions: Tensor | None = None,
        encoded: Tensor | None = None,
        encoder_mask: Tensor | None = None,
        cross: Pairs = (),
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
        return outputs_of(result, own)

    def arguments(self, kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], Any] | None:
        """For a call of the model that is such a step: its parts, and the cache that is to grow."""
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
            if (heard := rest.pop("attention_mask", None)) is None:
                heard = _ones(encoded, encoded.shape[1])
            elif encoded.is_cuda and not heard.any(1).all():  # such a row would attend to padding
                return None
            found["encoder_mask"] = heard
        past = found["past"] = _pairs(own)
        if not (past and isinstance(tokens, Tensor) and tokens.shape[1:] == (1,)):
            return None
        length = past[0][0].shape[2]
        if mask is not None:
            if mask.shape[1:] != (length + 1,) or not (mask[:, -1] == 1).all():
                return None
            found["past_mask"] = mask[:, :-1].contiguous()
        elif self._names is _DECODER_ONLY:
            found["past_mask"] = _ones(tokens, length)
        if "cache_position" in rest and rest.pop("cache_position").tolist() != [length]:
            return None
        asked = rest.pop("use_cache", None), rest.pop("return_dict", None)
        keeps = type(rest.pop("logits_to_keep", 0)) is int
        if asked != (True, True) or not keeps or any(not _is_off(*item) for item in rest.items()):
            return None
        return {name: value for name, value in found.items() if value is not None}, own

    def fit_for(self, call: Mapping[str, Any]) -> Fit:
        """For all calls with the names of this one. It may run the model."""
        return dict

    def extend(self, cache: Any, call: Mapping[str, Any], gained: Tensor) -> None:
        """Add to the model's own cache what the fitted `call` gave. An error leaves it as it is."""
        length = cache.layers[0].keys.shape[2]
        for layer, pair in zip(cache.layers, self._extended(call, gained, length)):
            layer.keys, layer.values = pair

    def _extended(self, call: Mapping[str, Any], gained: Tensor, length: int) -> Pairs:
        entries = iter(gained.unsqueeze(3).unbind(1))
        return [[torch.cat([old, next(entries)], 2) for old in pair] for pair in call["past"]]

    def following(self, call: Mapping[str, Any], gained: Tensor, tokens: Tensor) -> dict[str, Any]:
        """The arguments of the step after `call`, which gave the `gained` cache."""
        cache = _cache_of(call["past"])
        self.extend(cache, call, gained)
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


def agrees(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> bool:
    """Whether two results of a step differ only by rounding."""
    slack = max(1e-4, *(8 * torch.finfo(tensor.dtype).eps for tensor in expected.values()))
    pairs = ((found[name].float(), tensor.float()) for name, tensor in expected.items())
    return all(a.shape == b.shape and (a - b).norm() <= slack * b.norm() for a, b in pairs)


def _ones(rows: Tensor, length: int) -> Tensor:
    """`generate` drops a mask that hides nothing. With one in its place, one engine serves all."""
    return rows.new_ones(len(rows), length, dtype=torch.int64)


def _is_off(name: str, value: object) -> bool:
    return name.startswith("output_") and value is False


def _is(value: object, name: str) -> bool:
    return type(value) is getattr(sys.modules["transformers.cache_utils"], name)


def _pairs(cache: Any) -> Pairs:
    """None, unless it is a plain cache whose every layer holds something of one shape."""
    if not _is(cache, "DynamicCache") or getattr(cache, "offloading", False):
        return ()
    if not all(_is(layer, "DynamicLayer") and layer.keys is not None for layer in cache.layers):
        return ()
    pairs = tuple([(layer.keys, layer.values) for layer in cache.layers])
    shapes = {tensor.shape for pair in pairs for tensor in pair}
    return pairs if len(shapes) == 1 and len(shape := shapes.pop()) == 4 and shape[2] else ()


def _cache_of(pairs: Pairs) -> Any:
    """It shares their memory, which a cache never writes to."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    cache: Any = DynamicCache()
    for keys, values in pairs:
        cache.layers.append(layer := DynamicLayer())
        vars(layer).update(keys=keys, values=values, dtype=keys.dtype, device=keys.device)
        layer.is_initialized = True
    return cache


def outputs_of(result: Any, cache: Any) -> dict[str, Tensor]:
    """A step's. The cache's gain is by row, each layer's key and value, head and feature."""
    tensors = (tensor for layer in cache.layers for tensor in (layer.keys, layer.values))
    newest = torch.stack([tensor[:, :, -1] for tensor in tensors], 1)
    return {"logits": result.logits, "cache": newest}
