"""A program with its products in fewer bits and its rows packed. All else stays in 32 bits."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from servetune.backends.inductor.packing import Seats
from servetune.backends.inductor.program import ATTENTION, Product, Program, bias_of, kind
from servetune.versions import zip_equal

HALF, EIGHT = torch.float16, torch.float8_e4m3fn

_LARGEST = 448.0  # in eight bits
_HEADROOM = 8  # over the largest calibrated activation. It costs a float no precision.
_RESHAPES = {"view", "_unsafe_view"}
_MOVES = {"clone", "alias", "expand", "permute", "transpose", "slice", "select", "unflatten"}
_MOVES |= {"squeeze", "unsqueeze", "split", "split_with_sizes", "chunk", "unbind", *_RESHAPES}
_NORMS = {"layer_norm", "rms_norm"}


class Choice(NamedTuple):
    """How one product is computed. With a `peak` of its input, that is in eight bits."""

    dtype: torch.dtype = torch.float32
    peak: float | None = None


class _Packed(NamedTuple):
    rows: Tensor


class Lowered(nn.Module):
    """It takes the inputs, the slots if a `mask` is named, and then the values of `weights`."""

    def __init__(
        self, program: Program, choices: Mapping[str, Choice], mask: int | None = None
    ) -> None:
        super().__init__()
        self.program, self.mask = program, mask
        self.products = {node: product for product in program.products for node in product.nodes}
        self.choices = {p.name: choices.get(p.name, Choice()) for p in program.products}
        self.weights = {name: w.detach().contiguous() for name, w in self._find_weights()}

    def _find_weights(self) -> Iterator[tuple[str, Tensor]]:
        program = self.program
        for product in program.products:
            if product.is_layer:
                yield from _layer_weights(program, product, self.choices[product.name])
        for node in program.module.graph.nodes:
            users = [user for user in node.users if user not in program.constants]
            users = [u for u in users if u not in self.products or not self.products[u].is_layer]
            if node in program.constants and users and self.is_weight(node):
                halved = all(u in self.products and self.dtype(u) == HALF for u in users)
                value = program.constant(node)
                value = _halved(value) if halved else value
                yield node.name, value.permute(0, 2, 3, 1) if self.is_filter(node) else value

    def dtype(self, node: fx.Node) -> torch.dtype:
        return self.choices[self.products[node].name].dtype

    def is_weight(self, node: fx.Node) -> bool:
        device = self.program.example[0].device
        return node in self.program.seen and self.program.constant(node).device == device

    def is_filter(self, node: fx.Node) -> bool:
        """These are stored with their channels last."""
        return any(kind(user) == "conv2d" and user.args[1] is node for user in node.users)

    def answer(self, inputs: Sequence[Tensor], room: int = 0) -> tuple[Tensor, ...]:
        slots = [] if self.mask is None else [torch.arange(room, device=inputs[0].device)]
        with torch.no_grad():
            return self.forward(*inputs, *slots, *self.weights.values())

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = len(tensors) - len(self.weights)
        call = _Call(self, tensors[:given], dict(zip_equal(self.weights, tensors[given:])))
        for node in self.program.nodes:
            if node not in self.program.constants and node not in call.values:
                call.values[node] = call.compute(node)
        return tuple(call.widened(node, call.padded(node)) for node in self.program.outputs)


def _layer_weights(
    program: Program, product: Product, choice: Choice
) -> Iterator[tuple[str, Tensor]]:
    matrices = [program.constant(node.args[1]) for node in product.nodes]
    biases = [
        program.constant(bias).expand(len(matrix)) if bias else matrix.new_zeros(len(matrix))
        for matrix, bias in zip_equal(matrices, map(bias_of, product.nodes))
    ]
    matrix = torch.cat(matrices)
    if any(map(bias_of, product.nodes)):
        yield f"{product.name}.bias", torch.cat(biases).to(choice.dtype)
    if choice.peak is None:
        yield f"{product.name}.matrix", matrix.to(choice.dtype)
    else:
        step = matrix.abs().max().clamp(min=1e-12) / _LARGEST
        yield f"{product.name}.matrix", (matrix / step).to(EIGHT)
        yield f"{product.name}.step", step
        yield f"{product.name}.input_step", step.new_tensor(_input_step(choice.peak))


def _input_step(peak: float) -> float:
    return max(peak, 1e-12) * _HEADROOM / _LARGEST


def _halved(value: Any) -> Any:
    return value.to(HALF) if isinstance(value, Tensor) and value.dtype == torch.float32 else value


class _Call:
    """The values of one call. A product's result stays in 16 bits until it is computed on."""

    def __init__(
        self, lowered: Lowered, inputs: Sequence[Tensor], weights: Mapping[str, Tensor]
    ) -> None:
        self._lowered, self._program, self._weights = lowered, lowered.program, weights
        self.values: dict[fx.Node, Any] = dict(zip(self._program.inputs, inputs))
        self._other_form: dict[fx.Node, Tensor] = {}
        if lowered.mask is not None:
            self._seats = Seats(inputs[lowered.mask], inputs[-1])

    def _value(self, node: fx.Node) -> Any:
        if node not in self._program.constants:
            return self.values[node]
        if (weight := self._weights.get(node.name)) is None:
            return self._program.constant(node)
        return weight.permute(0, 3, 1, 2) if self._lowered.is_filter(node) else weight

    def padded(self, node: fx.Node) -> Any:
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
        if node not in self._other_form:
            self._other_form[node] = self._seats.pack(value)
        return self._other_form[node]

    def widened(self, node: fx.Node, value: Any) -> Any:
        return value.to(self._program.seen[node].dtype) if isinstance(value, Tensor) else value

    def _by_position(self, node: fx.Node) -> bool:
        program, mask = self._program, self._lowered.mask
        if mask is None or node not in program.seen:
            return False
        return program.seen[node].shape[:-1] == program.example[mask].shape

    def _stays_packed(self, node: fx.Node) -> bool:
        sources, seen, name = node.all_input_nodes, self._program.seen, kind(node)
        if not any(isinstance(self.values.get(source), _Packed) for source in sources):
            return False
        if name == "mean":
            alone = tuple(node.args[1:]) == ([-1], True)
        elif name in _NORMS:
            alone = len(node.args[1]) == 1  # type: ignore[arg-type]
        else:
            alone = name == "_to_copy" or torch.Tag.pointwise in getattr(node.target, "tags", ())
        shared = (s for s in sources if s in seen and not self._by_position(s))
        return alone and self._by_position(node) and all(len(seen[s].shape) <= 1 for s in shared)

    def compute(self, node: Any) -> Any:
        product = self._lowered.products.get(node)
        if product and product.is_layer:
            return self._layers(product)
        packed, name = self._stays_packed(node), kind(node)
        fetch = self._packed if packed else self.padded
        halves = product is not None and self._lowered.dtype(node) == HALF

        def argument(source: fx.Node) -> Any:
            value = fetch(source)
            if name in _MOVES or node.target is operator.getitem or name == "sym_size":
                return value
            return _halved(value) if halves else self.widened(source, value)

        args, kwargs = fx.map_arg((node.args, node.kwargs), argument)
        if halves and name == ATTENTION and len(args) > 3 and getattr(args[3], "dtype", 0) == HALF:
            args = *args[:3], args[3].clamp(min=torch.finfo(HALF).min), *args[4:]
        value = (torch.reshape if name in _RESHAPES else node.target)(*args, **kwargs)
        if name in _NORMS and any(map(self._is_halved_layer, node.users)):
            value = _halved(value)  # or it would be written twice
        return _Packed(value) if packed else value

    def _is_halved_layer(self, node: fx.Node) -> bool:
        return node in self._lowered.products and self._lowered.dtype(node) == HALF

    def _layers(self, product: Product) -> Any:
        """Sets the values of all of them, and returns the first."""
        choice, packed = self._lowered.choices[product.name], self._by_position(product.input)
        x = (self._packed if packed else self.padded)(product.input)
        matrix, bias, step, input_step = (
            self._weights.get(f"{product.name}.{part}")
            for part in ("matrix", "bias", "step", "input_step")
        )
        assert matrix is not None
        if choice.peak is None:
            joined = functional.linear(x.to(choice.dtype), matrix, bias)
        else:
            assert step is not None and input_step is not None
            # NaN, which the guard on the outputs finds, marks what would saturate.
            scaled = x.reshape(-1, x.shape[-1]).float() * (1 / _input_step(choice.peak))
            small = torch.where(scaled.abs() <= _LARGEST, scaled, torch.nan).to(EIGHT)
            joined = torch._scaled_mm(
                small, matrix.t(), input_step, step, bias, out_dtype=HALF, use_fast_accum=True
            ).reshape(*x.shape[:-1], len(matrix))
        widths = [self._program.seen[node].shape[-1] for node in product.nodes]
        for node, part in zip_equal(product.nodes, joined.split(widths, -1)):
            self.values[node] = _Packed(part) if packed else part
        return self.values[product.nodes[0]]
