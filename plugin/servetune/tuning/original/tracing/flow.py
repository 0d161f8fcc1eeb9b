"""What each value of a traced graph depends on."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from servetune.tuning.original.tracing.refusal import Untraceable

Value = Any
Node = Any

SIZES = ("aten::size", "aten::numel")
_RANDOM = ("aten::rand", "aten::bernoulli", "aten::normal", "aten::multinomial", "aten::uniform")
_ASSIGNMENTS = ("aten::copy_", "aten::index_put_", "aten::fill_")
_PARTS = ("aten::select", "aten::slice")


class Flow:
    """Raises Untunable where a tensor is read after a write that ONNX would not carry to it."""

    def __init__(self, graph: Any, inputs: Collection[Value]) -> None:
        self.nodes: list[Node] = list(_in_order(graph))
        self.varying = set(inputs)
        """Whatever depends on the inputs at all."""
        self.of_content = set(inputs)
        """Whatever depends on their values, or on chance."""
        self._written: dict[Value, set[Value]] = {}
        self._views: dict[Value, set[Value]] = {}
        self._stale: set[Value] = set()
        for node in self.nodes:
            self._follow(node)

    def _follow(self, node: Node) -> None:
        kind, given, made = node.kind(), list(node.inputs()), list(node.outputs())
        writes = kind.startswith("aten::") and kind.endswith("_") and not kind.endswith("__")
        views = writes or "(a" in node.schema().rpartition("->")[2]
        views = views or (kind == "prim::ListUnpack" and given[0] in self._views)
        if kind not in SIZES:
            spared = kind in _ASSIGNMENTS or (views and not writes)
            self.require_fresh(given[spared:])
        reached = list(made)
        if views:
            family = self._views.setdefault(given[0], {given[0]})
            if writes:
                told = list(_wholes(given[0])) if kind in _ASSIGNMENTS else []
                self._stale = (self._stale | family).difference(told)
                reached += told
                for value in told:
                    self._written.setdefault(value, set()).update(given)
            elif given[0] in self._stale:
                self._stale.update(made)
            family.update(made)
            self._views |= dict.fromkeys(made, family)
        chance = kind.startswith(_RANDOM)
        if chance or not self.varying.isdisjoint(given):
            self.varying.update(reached)
        if chance or (kind not in SIZES and not self.of_content.isdisjoint(given)):
            self.of_content.update(reached)

    def require_fresh(self, values: Collection[Value]) -> None:
        if not self._stale.isdisjoint(values):
            raise Untraceable(
                "The module changes a tensor in place through a view, which a trace would lose.",
                remedy="Assign to the part instead, as in `x[:, 0] = y`.",
            )

    def is_assigned_to(self, value: Value) -> bool:
        return value in self._written

    def ancestors(self, values: Collection[Value], until: Collection[str] = ()) -> set[Node]:
        """The nodes that they are computed by, up to and with those of the kinds in `until`."""
        seen, left = set(), list(values)
        while left:
            if (value := left.pop()) not in seen:
                seen.add(value)
                left += self._written.get(value, ())
                if value.node().kind() not in until:
                    left += value.node().inputs()
        return {value.node() for value in seen}


def _in_order(block: Any) -> Iterator[Node]:
    """Each call of a layer is a block, whose values are seen outside it."""
    for node in block.nodes():
        if node.kind() == "prim::TracedModuleForward":
            yield from _in_order(next(node.blocks()))
        else:
            yield node


def _wholes(part: Value) -> Iterator[Value]:
    """A value and those that it was indexed from. The exporter carries an assignment to them."""
    yield part
    while part.node().kind() in _PARTS:
        yield (part := next(part.node().inputs()))
