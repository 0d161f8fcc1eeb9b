"""Nested arguments and results, taken apart into tensors and put together again.

torch's pytree does this too, but takes as long as the whole budget of a call and does not know
`BatchEncoding` or plain dataclasses. A node is a hashable tuple:

    (TENSOR, dtype, rank, device)      (CONSTANT, type, value)
    (SEQUENCE, type, children)         (MAPPING | FIELDS, type, children, keys)
    (OPAQUE, description)

A NumPy array of numbers counts as a tensor, and its node ends in ARRAY.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Union

import numpy as np
import torch
from torch import Tensor

from servetune.data import digest
from servetune.errors import Untunable
from servetune.traffic.profile import input_name
from servetune.versions import zip_equal

TENSOR, CONSTANT, OPAQUE, ARRAY = "tensor", "constant", "opaque", "array"
SEQUENCE, MAPPING, FIELDS = "sequence", "mapping", "fields"
Node = tuple[Any, ...]
Path = tuple[Union[str, int], ...]

_PLAIN = frozenset({type(None), bool, int, float})
_LONGEST_OPTION = 24  # a longer string is content, and content is never recorded as text
_MOST_CHILDREN = 256

CONTAINERS: dict[str, type] = {}
"""The classes that have been described, by name. An import may not find those of a script."""


def flatten(value: Any, tensors: list[Tensor], subclasses: bool = False) -> Node:
    """The structure of `value`. Its tensors are appended to `tensors`."""
    kind = type(value)
    if kind is Tensor or (subclasses and isinstance(value, Tensor)):
        tensors.append(value)
        return TENSOR, value.dtype, value.ndim, value.device
    if kind in _PLAIN or (kind is str and len(value) <= _LONGEST_OPTION and value.isidentifier()):
        return CONSTANT, kind, value
    if isinstance(value, (dict, UserDict)) and len(value) <= _MOST_CHILDREN:
        keys = tuple(value)
        if all(type(key) in (str, int) for key in keys):
            children = tuple([flatten(item, tensors, subclasses) for item in value.values()])
            return MAPPING, kind, children, keys
    elif kind is tuple or kind is list or _is_named_tuple(kind):
        if len(value) <= _MOST_CHILDREN:
            return SEQUENCE, kind, tuple([flatten(item, tensors, subclasses) for item in value])
    elif dataclasses.is_dataclass(kind) and all(f.init for f in dataclasses.fields(kind)):
        keys = tuple(field.name for field in dataclasses.fields(kind))
        children = tuple([flatten(getattr(value, key), tensors, subclasses) for key in keys])
        return FIELDS, kind, children, keys
    elif kind is np.ndarray and _has_numbers(value):
        tensors.append(tensor := torch.from_numpy(value if is_shareable(value) else value.copy()))
        return TENSOR, tensor.dtype, tensor.ndim, tensor.device, ARRAY
    return OPAQUE, kind.__name__


def _has_numbers(array: np.ndarray) -> bool:
    is_number = array.dtype.kind in "bif" or array.dtype == np.uint8
    return is_number and array.itemsize <= 8 and array.dtype.isnative


def is_shareable(array: object) -> bool:
    """Whether it is a NumPy array whose memory torch can share."""
    if type(array) is not np.ndarray or not (_has_numbers(array) and array.flags.writeable):
        return False
    return all(step >= 0 and step % array.itemsize == 0 for step in array.strides)


def _is_named_tuple(kind: type) -> bool:
    """Also true of what `torch.max` and its like return."""
    return issubclass(kind, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields"))


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Node:
    """The structure of `(args, kwargs)`, whatever order the keywords came in."""
    keys = tuple(sorted(kwargs))
    positional = tuple([flatten(value, tensors) for value in args]) if args else ()
    named = tuple([flatten(kwargs[key], tensors) for key in keys])
    return SEQUENCE, tuple, ((SEQUENCE, tuple, positional), (MAPPING, dict, named, keys))


def build(node: Node, tensors: Iterator[Tensor]) -> Any:
    """The inverse of `flatten`."""
    tag = node[0]
    if tag == TENSOR:
        return next(tensors) if len(node) == 4 else next(tensors).numpy(force=True)
    if tag == CONSTANT:
        return node[2]
    kind = node[1]
    children = [build(child, tensors) for child in node[2]]
    if tag == SEQUENCE:
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    items = dict(zip_equal(node[3], children))
    return kind(**items) if hasattr(kind, "__dataclass_fields__") else kind(items)


def leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Every tensor, constant and opaque object in a structure, with its path."""
    if node[0] in (TENSOR, CONSTANT, OPAQUE):
        yield path, node
        return
    keys = node[3] if node[0] != SEQUENCE else getattr(node[1], "_fields", range(len(node[2])))
    for key, child in zip_equal(keys, node[2]):
        yield from leaves(child, (*path, key))


def opaque(node: Node) -> str | None:
    """The type of the first thing in a structure that cannot be put together again."""
    return next((leaf[1] for _, leaf in leaves(node) if leaf[0] == OPAQUE), None)


def has_arrays(node: Node) -> bool:
    return any(leaf[0] == TENSOR and ARRAY in leaf[4:] for _, leaf in leaves(node))


def has_words(call: Node, forward: Callable[..., Any] | None = None) -> bool:
    """Whether a call holds a string or a dict's key, either of which a request may have chosen.

    The names of its keywords count only if `forward` is given and does not declare them.
    """
    positional, (*_, named, keywords) = call[2]
    undeclared = forward and set(keywords) - set(_parameter_names(forward, keyword_only=True))
    return bool(undeclared) or any(words(describe(node)) for node in (positional, *named))


def words(described: Sequence[Any]) -> set[str]:
    """The strings and the dicts' keys in what `describe` gave."""
    tag, detail, *rest = described
    if tag == CONSTANT and isinstance(value := json.loads(detail), str):
        return {value}
    if tag not in (SEQUENCE, MAPPING, FIELDS):
        return set()
    return set(map(str, rest[1] if tag == MAPPING else ())).union(*map(words, rest[0]))


def input_names(node: Node, forward: Callable[..., Any]) -> tuple[str, ...]:
    """A name for each tensor of a call: its path, starting from the parameter's name."""
    parameters = _parameter_names(forward)
    paths: list[Path] = []
    for (group, key, *rest), leaf in leaves(node):
        if leaf[0] == TENSOR:
            if group == 0 and isinstance(key, int):
                key = parameters[key] if key < len(parameters) else f"args.{key}"
            paths.append((key, *rest))
    return _unique([input_name(path) for path in paths])


def output_names(node: Node) -> tuple[str, ...]:
    """A name for each tensor of a result: `logits`, `output`, `output.1`."""
    paths = [path for path, leaf in leaves(node) if leaf[0] == TENSOR]
    named = [p if p and isinstance(p[0], str) else ("output", *p) for p in paths]
    return _unique([input_name(path) for path in named])


def _parameter_names(forward: Callable[..., Any], keyword_only: bool = False) -> list[str]:
    if schema := getattr(forward, "schema", None):
        return [argument.name for argument in schema.arguments[1:]]
    try:
        parameters = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        p.name
        for p in parameters
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        or (keyword_only and p.kind == p.KEYWORD_ONLY)
    ]


def _unique(names: list[str]) -> tuple[str, ...]:
    return tuple(f"{n}_{i}" if names.count(n) > 1 else n for i, n in enumerate(names))


def describe(node: Node) -> list[Any]:
    """A structure as JSON values. Devices are left out, so that all workers agree."""
    if node[0] == TENSOR:
        return [TENSOR, dtype_name(node[1]), node[2], *node[4:]]
    if node[0] == CONSTANT:
        return [CONSTANT, json.dumps(node[2])]
    if node[0] == OPAQUE:
        return list(node)
    return [node[0], name_of(node[1]), [describe(child) for child in node[2]], *map(list, node[3:])]


def name_of(container: type) -> str:
    """The same in a process that multiprocessing has spawned. `revive` knows it from now on."""
    name = f"{container.__module__.replace('__mp_main__', '__main__')}:{container.__qualname__}"
    CONTAINERS[name] = container
    return name


def structure_id(node: Node) -> str:
    return digest(describe(node))


def revive(described: Sequence[Any], device: torch.device) -> Node:
    """The inverse of `describe`. Types are looked up among loaded modules, never imported."""
    tag, detail, *rest = described
    if tag == TENSOR:
        return TENSOR, getattr(torch, detail), rest[0], device, *rest[1:]
    if tag == CONSTANT:
        value = json.loads(detail)
        return CONSTANT, type(value), value
    module, _, name = detail.partition(":")
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, part, None)
    kind = CONTAINERS.get(detail, kind)
    container = isinstance(kind, type) and issubclass(kind, (tuple, list, dict, UserDict))
    if not (container or dataclasses.is_dataclass(kind)):
        what = f"The module takes a {name}, which the handler's initialize does not load."
        raise Untunable(what, "Import that class at the top of the handler.")
    children = tuple(revive(child, device) for child in rest[0])
    return tag, kind, children, *map(tuple, rest[1:])


def dtypes(described: Sequence[Any]) -> list[torch.dtype]:
    """Of the tensors in what `describe` gave. Its classes need not be loaded."""
    tag, detail, *rest = described
    if tag in (SEQUENCE, MAPPING, FIELDS):
        return [dtype for child in rest[0] for dtype in dtypes(child)]
    return [getattr(torch, detail)] if tag == TENSOR else []


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: Tensor) -> np.ndarray:
    """On the host, with bfloat16, which NumPy lacks, widened."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
