"""A TorchServe handler that passes tensors to a TorchScript or eager model, as they are.

A request is JSON (a nested list, or an object of them by argument name) or a safetensors file,
and is answered in the same format. The first axis of every input and output counts rows. One
option, under `handler:` in the model config: `dtype`, the type of JSON inputs (float32 by
default), or an object of types by argument name.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch.utils._pytree import tree_map_only
from ts.torch_handler.base_handler import BaseHandler

Tensors = dict[str, torch.Tensor]
# What torch raises for inputs of the wrong name, shape, type or range.
REJECTIONS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, torch.jit.Error)


class RawTensors(BaseHandler):
    def initialize(self, context: Any) -> None:
        options = (context.model_yaml_config or {}).get("handler") or {}
        named = options.get("dtype", "float32")
        self.dtypes = {}
        for argument, name in (named if isinstance(named, dict) else {None: named}).items():
            dtype = getattr(torch, str(name), None)
            if not isinstance(dtype, torch.dtype):
                raise ValueError(f"handler.dtype has {name!r}: write a type such as int64.")
            self.dtypes[argument] = dtype
        super().initialize(context)

    def handle(self, requests: list[dict[str, Any]], context: Any) -> list[Any]:
        replies: list[Any] = [""] * len(requests)

        def refuse(index: int, message: str) -> None:
            context.set_response_status(400, "Bad Request", index)
            replies[index] = {"code": 400, "message": message}

        # Requests that differ only in their number of rows share one call.
        groups: dict[frozenset[Any], dict[int, Tensors]] = defaultdict(dict)
        binary = set()
        for index, request in enumerate(requests):
            if context.get_request_header(index, "describe") == "True":
                continue
            context.set_response_content_type(index, "application/json")
            value = request.get("data") or request.get("body")
            try:
                inputs = self.read(value)
            except ValueError as error:
                refuse(index, str(error))
                continue
            if is_safetensors(value):
                binary.add(index)
            layout = frozenset((name, t.shape[1:], t.dtype) for name, t in inputs.items())
            groups[layout][index] = inputs

        pending = list(groups.values())
        while pending:
            group = pending.pop()
            try:
                output = self.call(list(group.values()))
            except torch.OutOfMemoryError:
                raise
            except REJECTIONS as error:
                if len(group) > 1:  # Find the request that is to blame.
                    pending.extend({index: inputs} for index, inputs in group.items())
                else:
                    reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
                    refuse(next(iter(group)), f"The model rejects these inputs: {reason}")
                continue
            parts = split(output, [rows_of(inputs) for inputs in group.values()])
            for index, part in zip(group, parts):
                if index in binary:
                    context.set_response_content_type(index, "application/octet-stream")
                    replies[index] = safetensors.torch.save(flatten(part))
                else:
                    replies[index] = json.dumps(part, default=torch.Tensor.tolist)
        return replies

    def read(self, value: Any) -> Tensors:
        """The tensors of one request. Raises ValueError with a message for the client."""
        try:
            if is_safetensors(value):
                inputs = safetensors.torch.load(bytes(value))
            else:
                value = json.loads(value) if isinstance(value, (bytes, bytearray, str)) else value
                lists = value if isinstance(value, dict) else {"input": value}
                default = self.dtypes.get(None, torch.float32)
                inputs = {
                    name: torch.tensor(rows, dtype=self.dtypes.get(name, default))
                    for name, rows in lists.items()
                }
        except (*REJECTIONS, KeyError, OverflowError, SafetensorError) as error:
            raise ValueError(
                f"The body holds no tensors ({error}). Send a safetensors file, or JSON: "
                "a nested list of numbers, or an object of such lists by argument name."
            ) from None
        rows = {len(tensor) if tensor.dim() else 0 for tensor in inputs.values()}
        if len(rows) != 1 or 0 in rows:
            shapes = {name: list(tensor.shape) for name, tensor in inputs.items()}
            raise ValueError(
                f"The inputs have the shapes {shapes}. "
                "Give each the same number of rows, at least one, on its first axis."
            )
        return inputs

    def call(self, group: list[Tensors]) -> Any:
        """One call of the model on all the rows. A lone input is passed by position."""
        with torch.inference_mode():
            batch = {
                name: torch.cat([inputs[name] for inputs in group]).to(self.device)
                for name in group[0]
            }
            output = self.model(*batch.values()) if len(batch) == 1 else self.model(**batch)
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, output)


def is_safetensors(value: Any) -> bool:
    """Such a file starts with its header's length in 8 bytes, and no JSON holds a zero byte."""
    return isinstance(value, (bytes, bytearray)) and value[7:9] == b"\0{"


def rows_of(inputs: Tensors) -> int:
    return len(next(iter(inputs.values())))


def split(output: Any, rows: list[int]) -> list[Any]:
    """Each request's rows of every tensor in `output`, in the same structure."""
    if len(rows) == 1:
        return [output]
    if isinstance(output, torch.Tensor):
        return list(output.split(rows))
    if isinstance(output, Mapping):
        parts = split(list(output.values()), rows)
        return [dict(zip(output, part)) for part in parts]
    if isinstance(output, (list, tuple)):
        columns = [split(item, rows) for item in output]
        return [[column[at] for column in columns] for at in range(len(rows))]
    return [output] * len(rows)


def flatten(output: Any, name: str = "output") -> Tensors:
    """The tensors of `output` under names such as `output`, `output.0` and `output.logits`."""
    if isinstance(output, torch.Tensor):
        return {name: output.clone(memory_format=torch.contiguous_format)}
    if not isinstance(output, (Mapping, list, tuple)):
        return {}
    items = output.items() if isinstance(output, Mapping) else enumerate(output)
    return {path: t for key, item in items for path, t in flatten(item, f"{name}.{key}").items()}
