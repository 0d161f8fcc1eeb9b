"""The file format of one sample: safetensors, with a checksum."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import safetensors.torch
import torch

from servetune.errors import Damaged


class Sample(NamedTuple):
    """The tensors of one call, on the CPU."""

    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor] = ()
    """The original's. Empty if an engine answered."""
    origin: str = ""
    """From `origin_of`: outputs are of use only to the model that gave them."""


def origin_of(fingerprint: str, structure: str) -> str:
    return f"{fingerprint}/{structure}"


def encode_sample(sample: Sample) -> bytes:
    tensors = {f"input.{i}": t.contiguous() for i, t in enumerate(sample.inputs)}
    tensors |= {f"output.{i}": t.contiguous() for i, t in enumerate(sample.outputs)}
    metadata = {"origin": sample.origin, "crc32": _checksum(list(tensors.values()))}
    return safetensors.torch.save(tensors, metadata)


def decode_sample(data: bytes) -> Sample:
    """Raises Damaged."""
    try:
        tensors = safetensors.torch.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        inputs, outputs = (
            [tensors[f"{side}.{i}"] for i in range(sum(name.startswith(side) for name in tensors))]
            for side in ("input", "output")
        )
        if metadata["crc32"] == _checksum([*inputs, *outputs]):
            return Sample(inputs, outputs, metadata["origin"])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise Damaged(f"A stored sample cannot be read: {error}") from error
    raise Damaged("A stored sample does not match its checksum.")


def _checksum(tensors: Sequence[torch.Tensor]) -> str:
    checksum = 0
    for tensor in tensors:
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
