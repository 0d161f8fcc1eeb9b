"""What a model's decoder makes of its encoder's outputs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

_LONGEST = 2  # times the usual output


class Decoder:
    def __init__(self, model: Any, steps: float) -> None:
        """`steps` is how many the usual output takes."""
        self._model, self._tokens = model, 1 + math.ceil(_LONGEST * steps)
        self.expected: dict[int, list[int]] = {}
        """By a row's hash, the output for the original encoder's states."""

    def greedy(self, states: Tensor, mask: Tensor | None) -> list[int]:
        """For one row, from the model's own start: no sample has the caller's prompt."""
        from transformers.modeling_outputs import BaseModelOutput

        model = self._model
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
