"""One call of a lowered program, operator by operator. Exporting it gives what is compiled."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from servetune.backends.inductor import products
from servetune.backends.inductor.packing import Packing, Seats, has_only, is_by_row
from servetune.backends.inductor.products import HALF, Choice, halved
from servetune.backends.inductor.program import (
    ATTENTION,
    NORMS,
    Product,
    Program,
    arguments_of,
    hides_nothing,
    is_filter,
    kind,
)
from servetune.versions import zip_equal

_RESHAPES = {"view", "_unsafe_view"}
_SAME_ORDER = {"clone", "alias", "unflatten", *_RESHAPES}
_MOVES = {"expand", "permute", "transpose", "slice", "select", "squeeze", "unsqueeze", "sym_size"}
_MOVES |= {"split", "split_with_sizes", "chunk", "unbind", *_SAME_ORDER}


class _Packed(NamedTuple):
    rows: Tensor


class Run:
    """A product's result stays in 16 bits, and packed, until something needs it otherwise."""

    def __init__(
        self,
        program: Program,
        choices: Mapping[fx.Node, Choice],
        packing: Packing | None,
        inputs: Sequence[Tensor],
        weights: Mapping[str, Tensor],
    ) -> None:
        self._program, self._choices, self._weights = program, choices, weights
        self._values: dict[fx.Node, Any] = dict(zip(program.inputs, inputs))
        self._other_form: dict[fx.Node, Tensor] = {}
        self._attended: dict[fx.Node, Tensor] = {}
        self._guards: dict[object, Tensor] = {}
        """What the packing assumes of this call."""
        self._packing = packing
        if packing:
            self._seats = Seats(inputs[packing.mask], inputs[-1])
            for index, filler in packing.fillers.items():
                self._guards[index] = has_only(filler, inputs[index], self._seats.real)

    def outputs(self) -> tuple[Tensor, ...]:
        """Their floats are NaN if a guard fails."""
        for node in self._program.nodes:
            if node not in self._program.constants and node not in self._values:
                self._values[node] = self._compute(node)
        found = [self._widened(node, self._padded(node)) for node in self._program.outputs]
        if self._guards:
            holds = torch.stack(list(self._guards.values())).all()
            found = [
                torch.where(holds, t, torch.nan) if t.is_floating_point() else t for t in found
            ]
        return tuple(found)

    def _value(self, node: fx.Node) -> Any:
        if node not in self._program.constants:
            return self._values[node]
        if (weight := self._weights.get(node.name)) is None:
            return self._program.constant(node)
        return weight.permute(0, 3, 1, 2) if is_filter(node) else weight

    def _padded(self, node: fx.Node) -> Any:
        if not isinstance(value := self._value(node), _Packed):
            return value
        if node not in self._other_form:
            self._other_form[node] = self._seats.unpack(value.rows)
        return self._other_form[node]

    def _packed(self, node: fx.Node) -> Any:
        """What is the same for every position stays as it is."""
        if isinstance(value := self._value(node), _Packed):
            return value.rows
        if not self._by_position(node):
            return value
        if (attended := self._attended.get(_before_transpose(_before_reshape(node)))) is not None:
            return attended.flatten(1)
        if node not in self._other_form:
            self._other_form[node] = self._seats.pack(value)
        return self._other_form[node]

    def _widened(self, node: fx.Node, value: Any) -> Any:
        is_half = isinstance(value, Tensor) and value.dtype == HALF
        return value.to(self._program.seen[node].dtype) if is_half else value

    def _by_position(self, node: fx.Node) -> bool:
        program, packing = self._program, self._packing
        if packing is None or node not in program.seen:
            return False
        return program.seen[node].shape[:-1] == program.example[packing.mask].shape

    def _stays_packed(self, node: Any) -> bool:
        sources, seen, name = node.all_input_nodes, self._program.seen, kind(node)
        if not any(isinstance(self._values.get(source), _Packed) for source in sources):
            return False
        if name == "mean":
            alone = tuple(node.args[1:]) == ([-1], True)
        elif name in NORMS:
            alone = len(node.args[1]) == 1
        else:
            alone = name == "_to_copy" or torch.Tag.pointwise in getattr(node.target, "tags", ())
        shared = (s for s in sources if s in seen and not self._by_position(s))
        return alone and self._by_position(node) and all(len(seen[s].shape) <= 1 for s in shared)

    def _compute(self, node: Any) -> Any:
        product, choice = self._program.product_of.get(node), self._choices.get(node, Choice())
        if product and product.is_layer:
            return self._layers(product, choice)
        if self._packing and node.name in self._packing.by_row and choice.dtype == HALF:
            return self._attention(node)
        packed, name = self._stays_packed(node), kind(node)

        def argument(source: fx.Node) -> Any:
            value = self._packed(source) if packed else self._padded(source)
            if name in _MOVES or node.target is operator.getitem:
                return value
            return halved(value) if choice.dtype == HALF else self._widened(source, value)

        args, kwargs = fx.map_arg((node.args, node.kwargs), argument)
        if name == ATTENTION and len(args) > 3 and hides_nothing(node.args[3]):
            args = *args[:3], None, *args[4:]
        elif name == ATTENTION and len(args) > 3 and getattr(args[3], "dtype", None) == HALF:
            args = *args[:3], args[3].clamp(min=torch.finfo(HALF).min), *args[4:]
        function = torch.reshape if name in _RESHAPES else node.target
        if choice.unfolded:
            function = products.unfolded(node, self._program)
        if name == "gelu" and all(each.peak is not None for each in self._readers(node)):
            function, kwargs = products.quick_gelu, {}
        value = function(*args, **kwargs)
        if name in NORMS and any(each.dtype == HALF for each in self._readers(node)):
            value = halved(value)  # or it would be written twice
        norms = (user for user in node.users if kind(user) in NORMS and user.args[0] is node)
        if any(each.half_stream for norm in norms for each in self._readers(norm)):
            value = halved(value)
        return _Packed(value) if packed else value

    def _readers(self, node: fx.Node) -> list[Choice]:
        return [self._choices.get(user, Choice()) for user in node.users]

    def _layers(self, product: Product, choice: Choice) -> Any:
        """Sets the values of all of them, and returns the first: none, if it went into a GELU."""
        packed = self._by_position(product.input)
        x = self._packed(product.input) if packed else self._padded(product.input)
        if gelu := products.gelu_after(product, choice):
            found = products.linear_gelu(x, product.name, self._weights)
            self._values[gelu] = _Packed(found) if packed else found
            return None
        joined = products.linear(x, product.name, choice, self._weights)
        widths = [self._program.seen[node].shape[-1] for node in product.nodes]
        for node, part in zip_equal(product.nodes, joined.split(widths, -1)):
            self._values[node] = _Packed(part) if packed else part
        return self._values[product.nodes[0]]

    def _attention(self, node: fx.Node) -> Tensor:
        """The compiler drops the padded result, where only a packed layer goes on from it."""
        given, seats = arguments_of(node), self._seats
        if (mask := given["attn_mask"]) not in self._guards:
            self._guards[mask] = is_by_row(self._padded(mask), seats.real)
        query, key, value = (halved(self._heads(given[name])) for name in ("query", "key", "value"))
        self._attended[node] = seats.attend(query, key, value, given["scale"])
        return seats.unpack(self._attended[node]).transpose(1, 2)

    def _heads(self, node: fx.Node) -> Tensor:
        """With no copy, if it is a layer's result that was only split into heads."""
        _, heads, _, features = self._program.seen[node].shape
        source = _before_transpose(node)
        if source and isinstance(value := self._values.get(_before_reshape(source)), _Packed):
            return value.rows.unflatten(1, (heads, features))
        return self._seats.pack(self._padded(node).transpose(1, 2))


def _before_reshape(node: Any) -> Any:
    while kind(node) in _SAME_ORDER:
        node = node.args[0]
    return node


def _before_transpose(node: Any) -> Any:
    """Of positions and heads. None if the node is no such transpose."""
    swaps = kind(node) == "transpose" and set(node.args[1:]) in ({1, 2}, {-3, -2})
    return node.args[0] if swaps else None
