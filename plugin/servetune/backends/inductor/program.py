"""An exported program, read for its products and for the constants that they take."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from servetune.backends.inductor.narrowing import narrow

CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "convolution"}
CONVOLUTIONS |= {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
ATTENTION = "scaled_dot_product_attention"
NORMS = {"layer_norm", "rms_norm"}
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", ATTENTION}
_PRODUCTS |= CONVOLUTIONS
_SAME_VALUES = {"expand", "unsqueeze", "slice", "view", "clone"}
_REARRANGE = {"view", "_unsafe_view", "clone", "transpose", "permute"}
_HIDE_NAN = {"nan_to_num", "fmax", "fmin", "nansum", "nanmean", "topk", "sort", "sign"}


class Seen(NamedTuple):
    """A tensor in the example call."""

    shape: torch.Size
    dtype: torch.dtype


class Product(NamedTuple):
    """One operator that may run in fewer bits; or linear layers of one input, which are joined."""

    nodes: tuple[fx.Node, ...]
    is_layer: bool
    """It is `linear`, with constant weights."""

    @property
    def name(self) -> str:
        return self.nodes[0].name

    @property
    def input(self) -> fx.Node:
        return self.nodes[0].all_input_nodes[0]

    @property
    def reads_attention(self) -> bool:
        source = self.input
        while kind(source) in _REARRANGE:
            source = source.all_input_nodes[0]
        return kind(source) == ATTENTION


def kind(node: fx.Node) -> str:
    """The operator's name in ATen, or nothing."""
    packet = getattr(node.target, "overloadpacket", None)
    return packet.__name__ if packet else ""


def arguments_of(node: Any) -> dict[str, Any]:
    """By name, with the defaults."""
    defaults = {each.name: each.default_value for each in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def hides_nothing(mask: Any) -> bool:
    """Given no attention mask, transformers exports `arange(...) >= 0`, which slows attention."""

    def source(node: Any) -> Any:
        while kind(node) in _SAME_VALUES or (kind(node) == "add" and node.args[1:] == (0,)):
            node = node.args[0]
        return node

    if not isinstance(mask, fx.Node) or kind(test := source(mask)) != "ge" or test.args[1] != 0:
        return False
    return source(test.args[0]).target is torch.ops.aten.arange.default


def is_filter(node: fx.Node) -> bool:
    """These are stored with their channels last."""
    return any(kind(user) == "conv2d" and user.args[1] is node for user in node.users)


class Program:
    def __init__(self, file: Path) -> None:
        exported = torch.export.load(file)
        self.example: tuple[Tensor, ...] = exported.example_inputs[0]
        # With nothing written in place, a value may be kept in any form.
        self.module: Any = exported.run_decompositions({}).module(check_guards=False)
        narrow(graph := self.module.graph)
        self.inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self.outputs: Sequence[fx.Node] = graph.output_node().args[0]
        self.varying = [
            [dim for dim, size in enumerate(node.meta["val"].shape) if not isinstance(size, int)]
            for node in self.inputs
        ]
        self.nodes = [n for n in graph.nodes if n.op == "call_function" and n.users]
        self.constants = {node for node in graph.nodes if node.op == "get_attr"}
        for node in self.nodes:
            sources = node.all_input_nodes
            if sources and self.constants.issuperset(sources):
                self.constants.add(node)
        self.seen: dict[fx.Node, Seen] = {}
        self.run(self.example, self._note)
        self.products = self._find_products()
        self.product_of = {node: product for product in self.products for node in product.nodes}

    def _note(self, node: fx.Node, value: object, arguments: object) -> None:
        if isinstance(value, Tensor):
            self.seen[node] = Seen(value.shape, value.dtype)

    def run(
        self, inputs: Sequence[Tensor], tell: Callable[[fx.Node, Any, Any], None] | None = None
    ) -> Sequence[Tensor]:
        """As exported. `tell` gets each node with its value and its arguments."""

        class Telling(fx.Interpreter):
            def run_node(self, n: fx.Node) -> Any:
                value = super().run_node(n)
                if tell:
                    tell(n, value, self.fetch_args_kwargs_from_env(n))
                return value

        with torch.no_grad():
            outputs: Sequence[Tensor] = Telling(self.module).run(
                *inputs, enable_io_processing=False
            )
        return outputs

    def constant(self, node: Any) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self.module)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.constant)
        with torch.no_grad():
            return node.target(*args, **kwargs)

    def _find_products(self) -> list[Product]:
        groups: dict[tuple[fx.Node, bool], list[fx.Node]] = {}
        for node in self.nodes:
            single = node in self.seen and self.seen[node].dtype == torch.float32
            if single and kind(node) in _PRODUCTS and node not in self.constants:
                first, *rest = node.all_input_nodes
                is_layer = kind(node) == "linear" and bool(rest) and self.constants.issuperset(rest)
                is_layer = is_layer and len(self.seen[rest[0]].shape) == 2
                groups.setdefault((first if is_layer else node, is_layer), []).append(node)
        return [Product(tuple(nodes), is_layer) for (_, is_layer), nodes in groups.items()]

    @functools.cached_property
    def show_nan(self) -> set[fx.Node]:
        """The nodes from which no operator could make a finite answer of NaN."""
        hiding: set[fx.Node] = set()
        for node in reversed(self.nodes):
            decides = node in self.seen and not self.seen[node].dtype.is_floating_point
            if decides or kind(node) in _HIDE_NAN or node in hiding:
                hiding.update(n for n in node.all_input_nodes if not _is_size(n))
        return set(self.nodes) - hiding


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (int, torch.SymInt))
