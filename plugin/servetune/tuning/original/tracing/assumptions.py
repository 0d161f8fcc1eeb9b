"""What a trace has frozen: a condition on the axes, a fixed axis, or a reason to refuse."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from servetune.errors import NAME_A_PART, Untunable
from servetune.traffic.conditions import EXACT
from servetune.tuning.original.tracing.flow import SIZES, Flow, Node
from servetune.tuning.original.tracing.readings import Reading, Readings
from servetune.tuning.original.tracing.refusal import Untraceable
from servetune.tuning.original.tracing.sizes import Sizes
from servetune.versions import zip_equal

ON_VALUES = "The module branches on the values of its inputs, which an export would freeze."

_C: Any = torch._C
# How many tensors these give depends on the size of a dimension.
_PARTING = ("unbind", "split", "unsafe_split", "chunk", "unsafe_chunk")


class Assumptions(NamedTuple):
    fixed: set[str]
    conditions: list[str]


def traced_call(
    function: Callable[..., tuple[Tensor, ...]],
    inputs: Sequence[Tensor],
    varying: Sequence[Mapping[int, str]],
) -> tuple[tuple[Tensor, ...], Assumptions]:
    """Make the call inside a trace. `varying` names each input's axes. Raises Untunable."""
    axes = dict(zip_equal(map(_C._get_value_trace, inputs), varying))
    readings = Readings()
    with readings.noting():
        outputs = function(*inputs)
    if not (state := _C._get_tracing_state()):
        raise Untraceable("The module catches an operator's error, which ends a trace.", "")
    results = [_C._get_value_trace(tensor) for tensor in outputs]
    _C._set_tracing_state(None)
    try:
        frozen = [r for r in readings.found if not (r.unless_used and r.unless_used.uses())]
        flow = Flow(state.graph(), axes)
        flow.require_fresh(results + [reading.value for reading in frozen])
        return outputs, _assumptions(flow, axes, frozen)
    finally:
        _C._set_tracing_state(state)


def _assumptions(flow: Flow, axes: Mapping[Any, Any], readings: list[Reading]) -> Assumptions:
    readings = [reading for reading in readings if reading.value in flow.varying]
    for reading in readings:
        if reading.value in flow.of_content:
            raise Untunable(ON_VALUES, NAME_A_PART, "export", reading.place)
    partings = [
        node
        for node in flow.nodes
        if node.kind().removeprefix("aten::") in _PARTING and node.output() in flow.varying
    ]
    wanted = [r.value for r in readings] + [v for node in partings for v in node.inputs()]
    sizes, found = Sizes(flow, axes, wanted), Assumptions(set(), [])

    def require(formula: Any, outcome: object, prefix: str, otherwise: set[str]) -> None:
        if formula is not None and outcome is not None and not formula.is_Symbol:
            with contextlib.suppress(KeyError):
                text = sizes.text(formula, prefix)
                if isinstance(outcome, bool):
                    found.conditions.append(text if outcome else f"not {text}")
                else:
                    found.conditions.append(f"{text} == {outcome}")
                return
        found.fixed.update(otherwise)

    for reading in readings:
        sources = flow.ancestors([reading.value], until=SIZES)
        read = [sizes.formula(node.output()) for node in sources if node.kind() in SIZES]
        if moving := _axes(sizes, read, reading.place):
            formula = sizes.formula(reading.value)
            if formula is None or sizes.axes(formula):
                require(formula, reading.found, EXACT, moving)
    for node in partings:
        found.fixed.update(_axes(sizes, _parted(sizes, node), ""))
    for formula in sizes.assumed:
        require(formula, True, "", sizes.axes(formula))
    return found


def _parted(sizes: Sizes, node: Node) -> list[Any]:
    whole, *counts, dim = node.inputs()
    if counts and counts[0].type().kind() == "ListType":
        return []
    return [sizes.dimension(whole, dim.toIValue()), *map(sizes.formula, counts)]


def _axes(sizes: Sizes, formulas: list[Any], place: str) -> set[str]:
    if any(formula is None for formula in formulas):
        what = "The module reads a size that does not follow from those of its inputs."
        raise Untraceable(f"{what} A trace would freeze it.", place)
    return {axis for formula in formulas for axis in sizes.axes(formula)}
