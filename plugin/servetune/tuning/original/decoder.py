"""What a model's decoder makes of its encoder's outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LONGEST = 2  # times the usual output
_MOST_TOKENS = 400  # Whisper has 448 positions


class Decoder:
    def __init__(self, model: Any, names: Sequence[str], steps: float) -> None:
        """The `names` are of the encoder's inputs. `steps` is how many the usual output takes."""
        self._model, self._names = model, names
        self._tokens = min(1 + math.ceil(_LONGEST * steps), _MOST_TOKENS)
        self.expected: dict[int, list[int]] = {}
        """By a row's hash, the output for the original encoder's states."""

    def greedy(self, states: Tensor, inputs: Sequence[Tensor]) -> list[int]:
        """For one row, from the model's own start: no sample has the caller's prompt."""
        from transformers.modeling_outputs import BaseModelOutput

        model, mask = self._model, dict(zip(self._names, inputs)).get("attention_mask")
        states = states.to(model.device, model.dtype)
        with torch.no_grad():
            tokens = model.generate(
                encoder_outputs=BaseModelOutput(last_hidden_state=states),
                attention_mask=mask if mask is None else mask.to(model.device),
                max_new_tokens=self._tokens,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                return_dict_in_generate=False,
            )
        return list(tokens[0].tolist())
