"""The sizes in a traced graph as formulas of the axes, found by running it on fake tensors."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from servetune.tuning.original.tracing.flow import SIZES, Flow, Node, Value

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "rsub": lambda a, b: b - a,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
}
_SAME_NUMBER = ("NumToTensor", "Int", "ScalarImplicit", "detach", "clone")
_INFIX = {
    **{"Add": "+", "Mul": "*", "Pow": "**", "PowByNatural": "**", "And": "and", "Or": "or"},
    **{"FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"},
    **{"Equality": "==", "Unequality": "!=", "LessThan": "<=", "GreaterThan": ">="},
    **{"StrictLessThan": "<", "StrictGreaterThan": ">"},
}
# What these assume of sizes chooses a kernel or strides, and never the shape of the result.
_ONE_FORMULA = ("conv", "linear", "matmul", "attention", "norm", "view", "reshape", "contiguous")
_PACKING = ("pack_padded_sequence", "pad_packed_sequence")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_NUMBERS = (int, torch.SymInt, torch.SymBool)
_UNKNOWN = object()

log = logging.getLogger("servetune")


class Sizes:
    def __init__(
        self, flow: Flow, axes: Mapping[Value, Mapping[int, str]], wanted: Collection[Value]
    ) -> None:
        """`axes` names the varying dimensions of each input. Only `wanted` can be asked about."""
        self._flow = flow
        self._axes: dict[Any, str] = {}
        self._environment = ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self._known: dict[Value, Any] = {}
        self.assumed: list[Any] = []
        """The conditions under which the formulas hold, for sizes from 2 up."""
        symbols: dict[str, Any] = {}
        needed = flow.ancestors(wanted)
        with FakeTensorMode(shape_env=self._environment, allow_fallback_kernels=False):
            for value, named in axes.items():
                shape = value.type().sizes()
                for dim, axis in named.items():
                    if axis not in symbols:
                        symbols[axis] = self._symbol(axis, shape[dim])
                    shape[dim] = symbols[axis]
                self._known[value] = torch.empty(shape, dtype=value.type().dtype())
            for node in filter(needed.__contains__, flow.nodes):
                self._run(node)

    def _symbol(self, axis: str, size: int) -> Any:
        symbol = self._environment.create_symbol(size, ConstantSource(axis), DimDynamic.DYNAMIC)
        self._axes[symbol] = axis
        return self._environment.create_symintnode(symbol, hint=size)

    def formula(self, value: Value) -> Any:
        """A number or a truth in SymPy's terms, or None if it is not known."""
        number = self._known.get(value)
        return _formula(number) if isinstance(number, _NUMBERS) else None

    def dimension(self, value: Value, dim: int) -> Any:
        tensor = self._argument(value)
        return None if tensor is _UNKNOWN else _formula(tensor.shape[dim])

    def axes(self, formula: Any) -> set[str]:
        return {self._axes[symbol] for symbol in getattr(formula, "free_symbols", ())}

    def text(self, formula: Any, prefix: str = "") -> str:
        """For `traffic.conditions`. Raises KeyError for a function that it does not have."""
        if formula.is_Symbol:
            return prefix + self._axes[formula]
        if formula.is_Integer:
            return f"({formula})" if formula < 0 else str(formula)
        kind, parts = type(formula).__name__, [self.text(part, prefix) for part in formula.args]
        if kind in ("Max", "Min"):
            return f"{kind.lower()}({', '.join(parts)})"
        return "(" + f" {_INFIX[kind]} ".join(parts) + ")"

    def _run(self, node: Node) -> None:
        guards, made = self._environment.guards, list(node.outputs())
        before = len(guards)
        try:
            result = self._result(node)
        except Exception:  # its results stay unknown, and no reading of them passes
            log.debug("No formula for %s.", node.kind(), exc_info=True)
            return
        if not any(word in node.kind() for word in _ONE_FORMULA):
            self.assumed += [guard.expr for guard in guards[before:]]
        for value, part in zip(made, [result] if len(made) == 1 else result):
            if isinstance(part, torch.Tensor):
                part = torch.empty(part.shape, dtype=part.dtype)  # strides would add assumptions
            if isinstance(part, torch.Tensor) or not self._flow.is_assigned_to(value):
                self._known[value] = part

    def _result(self, node: Node) -> Any:
        name, inputs = node.kind().partition("::")[2].strip("_"), list(node.inputs())
        if name == "Constant":
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                constant = node.output().toIValue()
                is_number = isinstance(constant, torch.Tensor) and not constant.ndim
                return constant.item() if is_number else constant
        numbers = [self._known.get(value) for value in inputs]
        if name in _SAME_NUMBER and isinstance(numbers[0], _NUMBERS):
            return numbers[0]
        natural = all(isinstance(number, int) and number >= 0 for number in numbers[:2])
        if name == "div" and (numbers[2:] == ["floor"] or (natural and numbers[2:] == ["trunc"])):
            name, numbers = "floor_divide", numbers[:2]
        if name in ("add", "sub", "rsub") and isinstance(numbers[-1], int) and numbers[2:] == [1]:
            numbers = numbers[:2]
        if name in _ARITHMETIC and all(isinstance(number, _NUMBERS) for number in numbers):
            return _ARITHMETIC[name](*numbers)
        given = [self._argument(value) for value in inputs]
        if any(argument is _UNKNOWN for argument in given):
            raise LookupError(name)
        if name in ("ListConstruct", "ListUnpack"):
            return given if name == "ListConstruct" else given[0]
        if node.kind() in SIZES:
            return given[0].numel() if name == "numel" else given[0].shape[given[1]]
        if name == "convolution":  # the tracer's `_convolution` crashes on a symbolic size
            return torch.ops.aten.convolution(*given[:9])
        if name in _PACKING:  # as in ONNX, where a packed sequence is a padded one
            return given[:2]
        if name in _RECURRENT:  # its own formula is a loop, which would fix the length
            return _recurred(given)
        schema = torch._C.parse_schema(node.schema())
        overloads = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
        function = getattr(overloads, schema.overload_name or "default")
        return function(**{formal.name: actual for formal, actual in zip(schema.arguments, given)})

    def _argument(self, value: Value) -> Any:
        known, kind = self._known.get(value, _UNKNOWN), value.type()
        if isinstance(known, torch.device):
            return torch.device("cpu")
        if kind.kind() != "TensorType" or isinstance(known, torch.Tensor):
            return known
        if kind.sizes() == [] or (kind.sizes() and value not in self._flow.varying):
            return torch.empty(kind.sizes(), dtype=kind.dtype())
        return _UNKNOWN


def _recurred(given: list[Any]) -> list[Any]:
    """The output and the last states. A packed call has its lengths second, and no batch_first."""
    packed = isinstance(given[3], list)
    state, both_ways = given[1 + packed], given[7 + packed]
    states = state if isinstance(state, list) else [state]
    width = states[0].shape[-1] * (1 + both_ways)
    return [given[0].new_empty(*given[0].shape[:-1], width), *states]


def _formula(number: Any) -> Any:
    """As it was made: `expr` would apply what has been assumed since."""
    return number if isinstance(number, int) else number.node._expr
