"""A TorchServe handler for a Hugging Face text encoder saved into the archive.

A text gives one vector, and a list of texts gives a list of vectors.
Options, under `handler:` in the model config: `max_length` in tokens, and `padding`, which is
`longest` (in the batch; the default) or `max_length`. Also `pooling`, which is `mean` (the
default) or `cls`, and `normalize` (true by default).
"""

from __future__ import annotations

import inspect
import json
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

try:  # It writes a vector five times as fast as the standard library.
    from pydantic_core import to_json
except ImportError:
    to_json = None  # type: ignore[assignment]

MAX_TEXTS = 256


class TextEmbeddings:
    class Pooled(torch.nn.Module):  # TorchServe allows one class at the top of a handler
        """The encoder with its pooling, so that no padded position is among a module's outputs."""

        def __init__(self, encoder: torch.nn.Module, mean: bool) -> None:
            super().__init__()
            self.encoder, self.mean, self.training = encoder, mean, False

        def forward(
            self, input_ids: torch.Tensor, attention_mask: torch.Tensor
        ) -> dict[str, torch.Tensor]:
            found = self.encoder(input_ids=input_ids, attention_mask=attention_mask)
            states = found.last_hidden_state.float()
            if not self.mean:
                return {"last_hidden_state": states[:, 0]}
            real = attention_mask[..., None].float()
            return {"last_hidden_state": (states * real).sum(1) / real.sum(1).clamp(min=1)}

    def initialize(self, context: Any) -> None:
        options = (context.model_yaml_config or {}).get("handler") or {}
        folder = context.system_properties["model_dir"]
        gpu_id = context.system_properties.get("gpu_id")
        on_gpu = gpu_id is not None and torch.cuda.is_available()
        self.device = torch.device(f"cuda:{gpu_id}" if on_gpu else "cpu")
        torch.manual_seed(0)  # Weights that the checkpoint lacks are then equal in every worker.
        self.model = AutoModel.from_pretrained(folder).to(self.device).eval()
        if "add_pooling_layer" in inspect.signature(type(self.model)).parameters:
            self.model.pooler = None  # its output is not used
        self.normalize = options.get("normalize", True)
        if self.normalize not in (True, False):
            raise ValueError(f"handler.normalize is {self.normalize!r}: write true or false.")
        self.pooling = options.get("pooling", "mean")
        if self.pooling not in ("mean", "cls"):
            raise ValueError(f"handler.pooling is {self.pooling!r}: write mean or cls.")
        self.pooled = self.Pooled(self.model, self.pooling == "mean")

        # The Rust tokenizer is called directly: its Python wrapper costs more than it does.
        tokenizer = AutoTokenizer.from_pretrained(folder)
        positions = getattr(self.model.config, "max_position_embeddings", 512)
        given = options.get("max_length") or int(min(tokenizer.model_max_length, positions))
        if not str(given).isdecimal():
            raise ValueError(f"handler.max_length is {given!r}: write digits only, as in 1024.")
        length = int(given)
        padding = options.get("padding", "longest")
        if padding not in ("longest", "max_length"):
            raise ValueError(f"handler.padding is {padding!r}: write longest or max_length.")
        self.tokenizer = tokenizer.backend_tokenizer
        self.tokenizer.enable_truncation(length, direction=tokenizer.truncation_side)
        self.tokenizer.enable_padding(
            direction=tokenizer.padding_side,
            pad_id=tokenizer.pad_token_id or 0,
            length=length if padding == "max_length" else None,
        )

    def handle(self, requests: list[dict[str, Any]], context: Any) -> list[Any]:
        replies: list[Any] = [""] * len(requests)
        texts: list[str] = []
        places: dict[int, int | slice] = {}
        for index, request in enumerate(requests):
            if context.get_request_header(index, "describe") == "True":
                continue
            context.set_response_content_type(index, "application/json")
            try:
                given = read_text(request, context.get_request_header(index, "body"))
            except ValueError as error:
                context.set_response_status(400, "Bad Request", index)
                replies[index] = {"code": 400, "message": str(error)}
                continue
            if isinstance(given, str):
                places[index] = len(texts)
                texts.append(given)
            else:
                places[index] = slice(len(texts), len(texts) + len(given))
                texts.extend(given)
        answers = self.embed(texts) if texts else []
        for index, place in places.items():
            # TorchServe's own encoder indents, which is several times slower.
            answer = answers[place]
            replies[index] = json.dumps(answer) if to_json is None else to_json(answer).decode()
        return replies

    def encode(self, texts: list[str]) -> dict[str, torch.Tensor]:
        if len(texts) == 1:  # encode_batch would wake a thread pool.
            rows = [self.tokenizer.encode(texts[0])]
        else:
            rows = self.tokenizer.encode_batch(texts)
        both = np.array([[row.ids for row in rows], [row.attention_mask for row in rows]], np.int64)
        ids, mask = torch.from_numpy(both).to(self.device).unbind()  # One copy to a GPU, not two.
        return {"input_ids": ids, "attention_mask": mask}

    def embed(self, texts: list[str]) -> list[list[float]]:
        with torch.inference_mode():
            pooled = self.pooled(**self.encode(texts))["last_hidden_state"]
            vectors = pooled.cpu().numpy().astype(np.float64)
        if self.normalize:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return vectors.round(7).tolist()  # Further digits are noise, and double the time of JSON.


def read_text(request: dict[str, Any], body_headers: dict[str, str] | None) -> str | list[str]:
    """The text, or the texts, of one request. Raises ValueError with a message for the client."""
    value = next((request[key] for key in ("data", "text", "body") if key in request), None)
    try:
        if isinstance(value, (bytes, bytearray)):
            value = value.decode("utf-8-sig")
            if (body_headers or {}).get("content-type") == "application/json":
                value = json.loads(value)
        if isinstance(value, dict):
            value = value.get("text")
        texts: list[Any] = value if isinstance(value, list) else [value]
        if all(isinstance(text, str) and text.encode() for text in texts):
            if not 0 < len(texts) <= MAX_TEXTS:
                raise ValueError(f"The request has {len(texts)} texts. Send 1 to {MAX_TEXTS}.")
            return value if isinstance(value, str) else texts
    except UnicodeError:
        raise ValueError("The text is not valid Unicode. Send it as UTF-8.") from None
    except (json.JSONDecodeError, RecursionError):
        raise ValueError("The body is not valid JSON. Send plain text as text/plain.") from None
    raise ValueError(
        'A text is missing or empty. Send text/plain, or JSON such as {"text": "..."} or a list.'
    )
