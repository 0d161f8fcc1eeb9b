"""The original as a program or an ONNX graph, with the conditions on shapes that it assumes."""

from __future__ import annotations

import contextlib
import operator
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import sympy
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel

from servetune import versions
from servetune.backends.onnx.rewriting import exact_patterns
from servetune.errors import NAME_A_PART, Untunable, one_line, place_of
from servetune.model import structure
from servetune.model.callee import distinct_outputs
from servetune.model.memory import TooLittleMemory, is_out_of_memory
from servetune.model.sessions import SessionModule
from servetune.traffic.conditions import EXACT, holds
from servetune.traffic.layout import Layout
from servetune.tuning.original.module import RANDOM, Original
from servetune.tuning.original.script_dicts import without_dicts
from servetune.tuning.original.session_graph import write_graph
from servetune.tuning.original.stand_ins.encoder import dropping_padding
from servetune.tuning.original.stand_ins.packed import with_packing
from servetune.tuning.original.stand_ins.pooling import adaptive_pooling
from servetune.tuning.original.tracing.assumptions import ON_VALUES, Assumptions, traced_call
from servetune.tuning.original.tracing.readings import unannounced
from servetune.tuning.original.tracing.refusal import Untraceable
from servetune.versions import zip_equal

OPSET = 20
UNBOUNDED = sys.maxsize
NAME_A_SMALLER_PART = "Name a smaller part of it in servetune.modules."

_RETURNS_A_NUMBER = (
    "The module returns a Python number that depends on its inputs.",
    "Have it return a tensor.",
)
_HAS_ARRAYS = (
    "The module takes or returns a NumPy array, which no export can follow.",
    "Have the handler convert it, with torch.from_numpy or .numpy().",
)
_Varying = dict[str, dict[int, str]]
"""By input and by dimension, the axis."""


class Exported(NamedTuple):
    bounds: dict[str, tuple[int, int]]
    """The sizes that each axis may take."""
    conditions: tuple[str, ...]


class Specialized(Exception):
    """The module's code fixes these axes. Nothing was written."""

    def __init__(self, axes: set[str]) -> None:
        self.axes = axes


class _Flat(nn.Module):
    """Tensors in, tensors out. The outer module's hooks stay outside, as they do in a worker."""

    def __init__(self, original: Original) -> None:
        super().__init__()
        self.module, self._arguments = original.module, original.arguments
        self.draws, self.training = original.draws, False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = structure.build(self._arguments, iter(inputs))
        outputs: list[Tensor] = []
        result = self.module.forward(*args, **kwargs)
        if structure.opaque(structure.flatten(result, outputs, subclasses=True)):
            raise Untunable(*_RETURNS_A_NUMBER)
        return tuple(t.float() if t.dtype == torch.bfloat16 else t for t in outputs)


class _Traced(nn.Module):
    """Keeps what the exporter's trace of it assumed."""

    def __init__(self, flat: _Flat, varying: _Varying, outputs: int) -> None:
        super().__init__()
        self.flat, self._varying, self._outputs = flat, list(varying.values()), outputs
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        self.assumed: Assumptions
        # Libraries need to be told on an old torch, where nothing else can export them.
        with contextlib.nullcontext() if versions.traces() else unannounced():
            function = with_packing(self.flat.forward)
            outputs, self.assumed = traced_call(function, inputs, self._varying)
        if len(outputs) != self._outputs:  # in a trace, a size is a tensor
            raise Untunable(*_RETURNS_A_NUMBER)
        if self.assumed.fixed:
            raise Specialized(self.assumed.fixed)
        return outputs


def is_scripted(module: nn.Module) -> bool:
    return any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())


def export(
    original: Original, layout: Layout, example: Sequence[Tensor], path: Path, trace: bool = False
) -> Exported:
    """Write a `.pt2` or an `.onnx` file. No varying axis of `example` may have size 1.

    `trace` asks for the legacy exporter on any torch. Raises Specialized, or Untunable.
    """
    assert original.result is not None
    if structure.has_arrays(original.arguments) or structure.has_arrays(original.result):
        raise Untunable(*_HAS_ARRAYS, "export")
    inputs = tuple(tensor.to(original.device, copy=True) for tensor in example)
    outputs = distinct_outputs(structure.output_names(original.result), list(layout.inputs))
    scripted = is_scripted(original.module)
    varying = {
        name: {index: dim for index, dim in enumerate(dims) if isinstance(dim, str)}
        for name, dims in layout.inputs.items()
    }
    if isinstance(original.module, SessionModule):
        write_graph(original.module, list(varying), outputs, OPSET, path)
        return Exported({a: (1, UNBOUNDED) for axes in varying.values() for a in axes.values()}, ())
    options = {"input_names": list(varying), "output_names": outputs, "opset_version": OPSET}
    exporter = _export_program
    if path.suffix == ".onnx" and (scripted or trace or versions.traces()):
        exporter = _export_script if scripted else _export_trace
    try:
        # The fused attention kernels would add conditions of their own, on alignment.
        attention = sdpa_kernel(SDPBackend.MATH)
        with torch.no_grad(), attention, exact_patterns(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with dropping_padding(original):
                return exporter(_Flat(original), inputs, varying, options, path)
    except (Specialized, Untunable, OSError):
        raise
    except GuardOnDataDependentSymNode as error:
        raise Untunable(ON_VALUES, NAME_A_PART, "export", place_of(error)) from error
    except Exception as error:
        if any(map(is_out_of_memory, filter(None, (error, error.__cause__)))):
            raise TooLittleMemory("memory ran out in the export.") from error
        cause, form = error.__cause__ or error, "ONNX" if path.suffix == ".onnx" else "a program"
        what = f"The module cannot be exported to {form} ({one_line(cause, 200)})."
        if exporter is _export_trace:
            raise Untraceable(what, place_of(cause), NAME_A_SMALLER_PART) from error
        raise Untunable(what, NAME_A_SMALLER_PART, "export", place_of(cause)) from error


def _export_script(
    flat: _Flat, inputs: tuple[Tensor, ...], varying: _Varying, options: dict[str, Any], path: Path
) -> Exported:
    """TorchScript keeps its branches in the graph, and only the legacy exporter takes it."""
    if not isinstance(flat.module, torch.jit.ScriptModule):
        raise Untunable(
            "The module mixes Python with TorchScript, and tracing it could freeze a branch.",
            "Name the TorchScript part in servetune.modules.",
            "export",
        )
    if flat.draws:
        raise Untunable(*RANDOM)
    traced = without_dicts(torch.jit.trace(flat, inputs, check_trace=False))
    with adaptive_pooling(OPSET):
        torch.onnx.export(traced, inputs, str(path), dynamo=False, dynamic_axes=varying, **options)
    return Exported({a: (1, UNBOUNDED) for axes in varying.values() for a in axes.values()}, ())


def _export_trace(
    flat: _Flat, inputs: tuple[Tensor, ...], varying: _Varying, options: dict[str, Any], path: Path
) -> Exported:
    from servetune.tuning.original.tracing.tidying import tidy  # slow to import

    traced = _Traced(flat, varying, len(options["output_names"]))
    options = options | {"dynamic_axes": varying, "training": torch.onnx.TrainingMode.PRESERVE}
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, versions.mended_exporter():
        raw = Path(scratch, path.name)
        with adaptive_pooling(OPSET):
            torch.onnx.export(traced, inputs, str(raw), dynamo=False, **options)
        if not tidy(raw, path):
            raise Untunable(*RANDOM)
    conditions = tuple(dict.fromkeys(traced.assumed.conditions))
    shapes = zip_equal((tensor.shape for tensor in inputs), varying.values())
    sizes = {axis: shape[dim] for shape, axes in shapes for dim, axis in axes.items()}
    return Exported({axis: (1, _largest(axis, sizes, conditions)) for axis in sizes}, conditions)


def _largest(axis: str, sizes: dict[str, int], conditions: Sequence[str]) -> int:
    """Where the conditions end an axis, as a table of positions does. `sizes` meets them."""
    good, bad = sizes[axis], UNBOUNDED + 1
    size = UNBOUNDED
    while size > good:
        named = sizes | {axis: size}
        named |= {EXACT + name: value for name, value in named.items()}
        good, bad = (size, bad) if all(holds(c, named) for c in conditions) else (good, size)
        size = (good + bad) // 2
    return good


def _export_program(
    flat: _Flat, inputs: tuple[Tensor, ...], varying: _Varying, options: dict[str, Any], path: Path
) -> Exported:
    dynamic = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in varying.values())
    with _any_parity():
        program = torch.export.export(flat, inputs, dynamic_shapes=(dynamic,), strict=False)
    if flat.draws and _uses_random_numbers(program):
        raise Untunable(*RANDOM)
    exported = _assumptions(program, list(varying.values()))
    if path.suffix == ".pt2":
        torch.export.save(program, path)
        return exported
    with _any_parity(), versions.one_table_of_operators():
        converted = torch.onnx.export(program, inputs, verbose=False, **options)
    assert converted is not None
    # Taking an operator apart can assume more: adaptive pooling freezes the size of its windows.
    if inputs[0].device.type == "cpu" or any(map(_pools_into_bins, program.graph.nodes)):
        exported = _assumptions(program, list(varying.values()))
    NameFixPass()(converted.model)  # an output may be named like a node's result: `embedding`
    converted.save(path, external_data=True)
    return exported


def _any_parity() -> contextlib.AbstractContextManager[object]:
    """To size a pooling layer's output, torch 2.11 asks for a remainder that changes nothing.

    That would tie the export to even, or to odd, sizes.
    """
    return patch("torch._meta_registrations.div_rtn", operator.floordiv, create=True)


def _pools_into_bins(node: Any) -> bool:
    return "aten.adaptive_" in str(node.target) and set(node.args[1]) != {1}


def _uses_random_numbers(program: Any) -> bool:
    """wav2vec2 and Whisper draw one for each layer, and look at it only in training."""

    def is_random(node: Any) -> bool:
        seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        named = zip(node.target._schema.arguments, node.args) if seeded else ()
        given = {argument.name: value for argument, value in named} | dict(node.kwargs)
        if "attention" in str(node.target):
            return bool(given.get("dropout_p"))
        return seeded and given.get("train", True) and given.get("p", 1) != 0

    graphs = [m.graph for m in program.graph_module.modules() if hasattr(m, "graph")]
    return any(node.users and is_random(node) for graph in graphs for node in graph.nodes)


def _assumptions(program: Any, varying: list[dict[int, str]]) -> Exported:
    """What tracing assumed of the sizes, in terms of the layout's axes."""
    from torch.utils._sympy.printers import PythonPrinter

    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    sizes = [
        (axis, node.meta["val"].shape[dim])
        for node, axes in zip_equal(placeholders[-len(varying) :], varying)
        for dim, axis in axes.items()
    ]
    fixed = {axis for axis, size in sizes if isinstance(size, int) or size.node.expr.is_number}
    if fixed:
        raise Specialized(fixed)
    if not sizes:
        return Exported({}, ())

    environment = sizes[0][1].node.shape_env
    names = {size.node._expr: sympy.Symbol(axis, integer=True) for axis, size in sizes}
    bounds = dict.fromkeys((axis for axis, _ in sizes), (1, UNBOUNDED))
    facts = [guard.expr for guard in environment.guards]
    facts += [a.expr for group in environment.deferred_runtime_asserts.values() for a in group]
    for axis, size in sizes:
        facts.append(sympy.Eq(size.node._expr, size.node.expr))
        if known := environment.var_to_range.get(size.node._expr):
            low = 1 if known.lower <= 2 else int(known.lower)
            high = int(known.upper) if known.upper < UNBOUNDED else UNBOUNDED
            bounds[axis] = max(bounds[axis][0], low), min(bounds[axis][1], high)
    conditions = []
    for fact in facts:
        # Other symbols stand for sizes that depend on values; the graph computes those itself.
        if fact.free_symbols and fact.free_symbols <= names.keys():
            renamed = fact.xreplace(names)
            if renamed is not sympy.true:
                conditions.append(PythonPrinter().doprint(renamed))
    return Exported(bounds, tuple(dict.fromkeys(conditions)))
