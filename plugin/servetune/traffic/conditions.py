"""Conditions on axis sizes, such as `axis1 % 2 == 0`, kept as text and never executed."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

EXACT = "exact_"
"""Before the name of an axis, its size even where that is 1. The bare name is then 2."""

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "max": max,
    "min": min,
    "round": round,
    "float": float,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.sqrt": math.sqrt,
    "math.trunc": math.trunc,
    "torch._sym_sqrt": math.sqrt,
    "torch.sym_float": float,
    "torch.sym_max": max,
    "torch.sym_min": min,
}


def holds(condition: str, sizes: Mapping[str, int]) -> bool:
    """Whether the condition is true. One that cannot be evaluated is not."""
    try:
        return bool(_value(ast.parse(condition, mode="eval").body, sizes))
    except (ArithmeticError, KeyError, SyntaxError, TypeError, ValueError):
        return False


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    if isinstance(node, ast.Constant) and isinstance(node.value, (int, float)):
        return node.value
    if isinstance(node, ast.Name):
        return sizes[node.id]
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_value(node.operand, sizes))
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left, sizes), _value(node.right, sizes))
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        compare = _OPERATORS[type(node.ops[0])]
        return compare(_value(node.left, sizes), _value(node.comparators[0], sizes))
    if isinstance(node, ast.BoolOp):
        junction = all if isinstance(node.op, ast.And) else any
        return junction(_value(value, sizes) for value in node.values)
    if isinstance(node, ast.Call):
        return _FUNCTIONS[ast.unparse(node.func)](*(_value(a, sizes) for a in node.args))
    raise ValueError(ast.dump(node))
