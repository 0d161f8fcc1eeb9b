"""Editing a loaded model with `onnx_ir`, without copying the weights that stay."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import ModelProto
from onnx_ir.passes.common import RemoveUnusedNodesPass

from servetune.errors import ServeTuneError, one_line


@contextmanager
def editing(proto: ModelProto, prefix: str = "edit") -> Iterator[Editor]:
    """At the end, `proto` has the edited graph, less what no output depends on.

    Nodes and values must not be used after that. `prefix` starts the names that are not given.
    """
    editor = Editor(proto, prefix)
    nodes = list(editor.graph.all_nodes())
    inner = [value for graph in editor.graph.subgraphs() for value in graph.initializers.values()]
    try:
        yield editor
        editor.prune()
        main = proto.graph
        for index in reversed(range(len(main.initializer))):
            if not editor.stored[index].is_initializer():
                del main.initializer[index]
        del main.node[:], main.input[:], main.output[:], main.value_info[:]
        del main.metadata_props[:], main.quantization_annotation[:]
        editor.graph.initializers.clear()  # They are in `main` already.
        ir.serde.serialize_graph_into(main, editor.graph)
    finally:
        # Any one tensor holds all of the proto's memory, and the graph's cycles are freed late.
        for value in editor.stored + inner:
            value.const_value = None
        for node in nodes:
            node.attributes.clear()


class Editor:
    """A graph, and ways to add to it. New nodes go just `before` that node, or else last."""

    def __init__(self, proto: ModelProto, prefix: str) -> None:
        try:
            self.model = ir.from_proto(proto)
        except ir.serde.SerdeError as error:
            reason = one_line(error.__cause__ or error)
            raise ServeTuneError(f"The graph cannot be read ({reason}). Export it again.") from None
        self.proto, self.graph, self._prefix = proto, self.model.graph, prefix
        self.before: ir.Node | None = None
        self.stored = [self.graph.initializers[tensor.name] for tensor in proto.graph.initializer]
        """The value of each of the proto's initializers. Only `constant` may add one."""
        for value in self.stored:
            if not value.is_graph_input():  # Exporters leave stale entries in `value_info`.
                value.dtype, value.shape = value.const_value.dtype, value.const_value.shape

    def add(
        self, op: str, *inputs: ir.Value, name: str = "", domain: str = "", **attributes: Any
    ) -> ir.Value:
        """The result of a new node, which has the same name."""
        name = name or f"{self._prefix}_{len(self.graph)}"
        node = ir.node(op, inputs, attributes, domain=domain, name=name, outputs=[ir.val(name)])
        return self._insert(node)[0]

    def add_many(
        self, op: str, count: int, *inputs: ir.Value, **attributes: Any
    ) -> Sequence[ir.Value]:
        """The results of a new node that has `count` of them."""
        name = f"{self._prefix}_{len(self.graph)}"
        outputs = [ir.val(f"{name}_{index}") for index in range(count)]
        return self._insert(ir.node(op, inputs, attributes, name=name, outputs=outputs))

    def _insert(self, node: ir.Node) -> Sequence[ir.Value]:
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        return node.outputs

    def constant(self, values: Any, name: str = "") -> ir.Value:
        """A new initializer, of the type that NumPy gives `values`."""
        name = name or f"{self._prefix}_constant_{len(self.stored)}"
        tensor = self.proto.graph.initializer.add()
        ir.serde.serialize_tensor_into(tensor, ir.tensor(np.asarray(values), name=name))
        self.stored.append(ir.tape.Tape(self.graph).initializer(ir.from_proto(tensor)))
        return self.stored[-1]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes the name, the type and the readers of `old`."""
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def prune(self) -> None:
        """Remove the nodes and initializers that no output depends on."""
        RemoveUnusedNodesPass()(self.model)

    def has_branches(self) -> bool:
        """Whether any node has a graph of its own, as If and Loop do."""
        return any(True for _ in self.graph.subgraphs())

    def varying(
        self, unless: Collection[str] = (), also: Collection[str] = ()
    ) -> dict[ir.Value, None]:
        """In order, the inputs and all that is computed from them, or by an operator in `also`."""
        found = dict.fromkeys(value for value in self.graph.inputs if not value.is_initializer())
        for node in self.graph:
            follows = node.op_type not in unless and any(value in found for value in node.inputs)
            if follows or node.op_type in also:
                found |= dict.fromkeys(node.outputs)
        return found


def maker(value: ir.Value | None) -> str:
    """The operator that gives the value. Empty for an input or an initializer."""
    return value.producer().op_type if value and value.producer() else ""


def dims(value: ir.Value) -> list[int | str]:
    """What the graph says of the shape. An axis is 0 if nothing is known of it."""
    return [dim if isinstance(dim, int) else dim.value or 0 for dim in value.shape or ()]
