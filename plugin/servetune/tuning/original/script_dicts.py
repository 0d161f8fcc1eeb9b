"""Taking dicts out of a TorchScript graph, since the exporter has no operator for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.jit._recursive import wrap_cpp_module

_C: Any = torch._C
_MAKERS = ("prim::DictConstruct", "aten::dict")
_SET, _GET, _HAS = "aten::_set_item", "aten::__getitem__", "aten::__contains__"


def without_dicts(module: Any) -> Any:
    """A copy in which each lookup is the value itself, where no input can change which that is."""
    if not any(map(_makes_dict, _nodes(module.inlined_graph))):
        return module
    frozen = wrap_cpp_module(_C._freeze_module(module._c, preserveParameters=True))
    graph = frozen.graph
    while any(_dissolve(graph, node) for node in _nodes(graph) if _makes_dict(node)):
        _C._jit_pass_constant_propagation(graph)
    return frozen


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _makes_dict(node: Any) -> bool:
    return node.kind() == _MAKERS[0] or (node.kind() == _MAKERS[1] and not node.inputsSize())


def _key(value: Any) -> str | int | None:
    key = value.toIValue()
    return key if isinstance(key, (str, int)) else None


def _dissolve(graph: Any, maker: Any) -> bool:
    """Only if every key is a constant, and no branch or loop writes to the dict."""
    made, given = maker.output(), list(maker.inputs())
    items = {_key(key): value for key, value in zip(given[::2], given[1::2])}
    if None in items or any(
        u.offset or u.user.kind() not in (_SET, _GET, _HAS) for u in made.uses()
    ):
        return False
    users = [node for node in _nodes(graph) if node.inputsSize() and node.inputsAt(0) is made]
    found = []
    for user in users:
        key, kind = _key(user.inputsAt(1)), user.kind()
        if key is None or (kind == _GET and key not in items):
            return False
        if kind != _SET:
            found.append((user, items[key] if kind == _GET else key in items))
        elif user.owningBlock() is maker.owningBlock():
            items[key] = user.inputsAt(2)
        else:
            return False
    for user, value in reversed(found):  # a value may itself be an earlier lookup
        with graph.insert_point_guard(user):
            known = graph.insertConstant(value) if isinstance(value, bool) else value
        user.output().replaceAllUsesWith(known)
    for node in (*reversed(users), maker):
        node.destroy()
    return True
