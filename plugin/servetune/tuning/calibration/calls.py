"""Batches from the arguments of calls, and from what a data loader yields."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Union

import numpy as np
from onnx import TensorProto, helper

from servetune.backends.onnx.graph import Feed
from servetune.errors import ServeTuneError
from servetune.traffic.profile import input_name
from servetune.versions import zip_equal

Path = tuple[Union[str, int], ...]


def name_by_signature(
    subject: str, args: Sequence[Any], kwargs: Mapping[str, Any], module: Callable[..., Any]
) -> Feed:
    """The call's tensors, each named by its path in the arguments of the module's `forward`."""
    signature = inspect.signature(getattr(module, "forward", module))
    try:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise ServeTuneError(
            f"{subject} does not fit forward{signature}: {error}. Record calls of this module."
        ) from None
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= arguments.pop(name, {})
    return {input_name(path): array for path, array in _tensors(arguments)}


def name_by_inputs(
    subject: str, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]
) -> Feed:
    """The call's tensors under a model's input names: by key where one fits, else by position."""
    feed = {input_name(path): array for path, array in _tensors(kwargs)}
    unnamed = []
    for path, array in _tensors(args):
        if name := _match(path[1:], [name for name in names if name not in feed]):
            feed[name] = array
        else:
            unnamed.append(array)
    free = [name for name in names if name not in feed]
    if len(unnamed) > len(free):
        raise ServeTuneError(
            f"{subject} has {len(feed) + len(unnamed)} tensors but the model takes "
            f"{', '.join(names)}. Leave out the others."
        )
    return feed | dict(zip(free, unnamed))


def without_labels(batch: Any, names: Sequence[str]) -> Feed:
    """The model's inputs in a loader's batch. Other keys, and trailing items, are labels."""
    tensors = list(_tensors(batch))
    by_key = {}
    for path, array in tensors:
        if name := _match(path, names) or _match(path[1:], names):
            by_key[name] = array
    if by_key:
        return by_key
    first = tensors[0][0] if tensors else ()
    if any(isinstance(part, str) for part in first):  # Keys that fit nothing: have them reported.
        return {input_name(path): array for path, array in tensors}
    return {name: array for name, (_, array) in zip(names, tensors)}


def to_array(tensor: Any) -> np.ndarray:
    """A torch tensor, on any device, or an array, as an array. It may share their memory."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    return tensor.numpy()


def _match(path: Path, names: Sequence[str]) -> str | None:
    """The one name that is this path of keys, or ends with it."""
    if not any(isinstance(part, str) for part in path):
        return None
    key = input_name(path)
    found = [key] if key in names else [name for name in names if name.endswith(f".{key}")]
    return found[0] if len(found) == 1 else None


def _tensors(value: Any, path: Path = ()) -> Iterator[tuple[Path, np.ndarray]]:
    """Copies of the tensors in nested containers, with their paths."""
    if isinstance(value, np.ndarray) or hasattr(value, "detach"):
        yield path, np.array(to_array(value), order="C")
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, (*path, key))
    elif isinstance(value, (list, tuple)):
        for key, item in zip_equal(getattr(value, "_fields", range(len(value))), value):
            yield from _tensors(item, (*path, key))
