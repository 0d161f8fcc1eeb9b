"""Conditions on axis sizes, such as `axis1 % 2 == 0`, kept as text and never executed."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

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
    match node:
        case ast.Constant(value=int() | float() as value):
            return value
        case ast.Name(id=name):
            return sizes[name]
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](_value(operand, sizes))
        case (
            ast.BinOp(left=left, op=operation, right=right)
            | ast.Compare(left=left, ops=[operation], comparators=[right])
        ):
            return _OPERATORS[type(operation)](_value(left, sizes), _value(right, sizes))
        case ast.BoolOp(op=junction, values=values):
            return (all if isinstance(junction, ast.And) else any)(_value(v, sizes) for v in values)
        case ast.Call(func=function, args=arguments):
            return _FUNCTIONS[ast.unparse(function)](*(_value(a, sizes) for a in arguments))
    raise ValueError(ast.dump(node))
