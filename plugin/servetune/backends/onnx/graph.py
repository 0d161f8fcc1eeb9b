"""Reading, checking and writing ONNX graphs, for both backends.

A loaded model is a private copy in memory: nothing here writes to, or beside, a source file.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.external_data_helper import load_external_data_for_model, uses_external_data

from servetune.errors import ServeTuneError, explained, one_line
from servetune.versions import zip_equal

Feed = dict[str, np.ndarray]
Ranges = Mapping[str, tuple[float, float]]

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
# Protobuf stops at 2 GiB. The margin is for the nodes, and for what later steps add.
INLINE_LIMIT = 1_900_000_000
# Values this large stand for "minus infinity" in attention masks. They are not data.
MASK_LEVEL = 1e8
_SMALL_TENSOR = 1024


class TensorSpec(NamedTuple):
    """An input or output. An axis is None where it is dynamic, the shape where the rank is."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...] | None

    def admits(self, shape: tuple[int, ...]) -> bool:
        """Whether a tensor of this shape may be given."""
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size in (None, found) for size, found in zip_equal(self.shape, shape)
        )

    def shape_text(self) -> str:
        """The shape for a message, such as `(?, 3, 224, 224)`."""
        return "any shape" if self.shape is None else str(self.shape).replace("None", "?")


def load_model(
    path: str | os.PathLike[str], *, weights: bool = True, max_bytes: int | None = None
) -> ModelProto:
    """Read a model; with `weights=False`, without its external data. Every node gets a name."""
    path = Path(path)
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise ServeTuneError(f"{path} {found}, but an ONNX model is expected. Give its file.")
    if max_bytes is not None and (size := path.stat().st_size) > max_bytes:
        raise ServeTuneError(
            f"{path} has {size:,} bytes but the limit for a graph is {max_bytes:,}. "
            "Save its weights as external data, or raise graph_bytes (--max-graph-bytes)."
        )
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise _broken(path, one_line(error)) from None
    if not model.graph.output:
        raise _broken(path, "it has no outputs")
    for location in _locations(model):
        if not (path.parent / location).is_file():
            raise ServeTuneError(
                f"{path} keeps weights in {location}, which is missing. Put it beside the model."
            )
    if weights:
        load_weights(model, path)
    _name_nodes(model.graph)
    return model


def load_weights(model: ModelProto, path: Path) -> None:
    """Read the external data of a model that came from `path`."""
    try:
        load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise _broken(path, one_line(error)) from None


def check_model(path: str | os.PathLike[str], *, max_bytes: int | None = None) -> ModelProto:
    """`load_model` without external weights, and ONNX's own check of the graph."""
    model = load_model(path, weights=False, max_bytes=max_bytes)
    try:
        onnx.checker.check_model(os.fspath(path))
    except onnx.checker.ValidationError as error:
        raise _broken(Path(path), one_line(error)) from None
    return model


def save_model(model: ModelProto, path: Path) -> None:
    """Write one file or, near 2 GB, also `data_file(path)`, which empties `model` of weights."""
    data = data_file(path)
    data.unlink(missing_ok=True)
    if sum(map(_bytes, model.graph.initializer)) > INLINE_LIMIT:
        with data.open("wb") as file:
            for tensor in filter(_is_large, model.graph.initializer):
                if raw := tensor.raw_data:
                    # ONNX Runtime maps a weight into memory only from an aligned offset.
                    offset = file.seek(-(-file.tell() // 4096) * 4096)
                    file.write(raw)
                    onnx.external_data_helper.set_external_data(tensor, data.name, offset, len(raw))
                    tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def copy_model(source: Path, target: Path) -> None:
    """Copy a model with its weights, so that `target` needs none of the source's files."""
    save_model(load_model(source), target)


def data_file(path: Path) -> Path:
    """Where `save_model` puts the weights that do not fit in `path`."""
    return path.with_name(f"{path.name}.data")


def model_files(path: Path, model: ModelProto) -> list[Path]:
    """The model's file and its external data; `model` was loaded with `weights=False`."""
    return [path, *(path.parent / location for location in _locations(model))]


def inputs(model: ModelProto) -> list[TensorSpec]:
    """The inputs that a caller must give, in order."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return [_spec(value) for value in model.graph.input if value.name not in constants]


def outputs(model: ModelProto) -> list[TensorSpec]:
    """The outputs, in order."""
    return [_spec(value) for value in model.graph.output]


def skeleton(model: ModelProto) -> ModelProto:
    """A copy whose large weights are inputs instead: cheap to analyse, whatever the model's size.

    It has no `value_info`, since exporters leave stale entries there.
    """
    source = model.graph
    large = {tensor.name: tensor for tensor in source.initializer if _is_large(tensor)}
    constants = {tensor.name for tensor in source.initializer}
    graph = helper.make_graph(
        source.node,
        source.name or "main",
        [value for value in source.input if value.name not in constants]
        + [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large.values()],
        source.output,
        [tensor for tensor in source.initializer if tensor.name not in large],
    )
    return helper.make_model(
        graph,
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=max(model.ir_version, 4),
    )


def opset(model: ModelProto) -> int:
    """The version of the standard operators."""
    return max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def raise_opset(model: ModelProto, least: int) -> None:
    """Convert the model to opset `least`, if it has an older one."""
    if opset(model) < least:
        failure = f"The model's opset {opset(model)} cannot be converted to {least}"
        with explained(failure, "Export it with a newer opset."):
            raised = onnx.version_converter.convert_version(skeleton(model), least)
        known = {tensor.name for tensor in model.graph.initializer}
        model.graph.initializer.extend(t for t in raised.graph.initializer if t.name not in known)
        del model.graph.node[:], model.opset_import[:]
        model.graph.node.extend(raised.graph.node)
        model.opset_import.extend(raised.opset_import)


def infer_types(model: ModelProto) -> dict[str, int]:
    """Renew the model's `value_info`, and return the element type of each tensor that has one."""
    graph = model.graph
    inferred = onnx.shape_inference.infer_shapes(skeleton(model)).graph
    known = {value.name: value for value in graph.value_info}
    known |= {v.name: v for v in inferred.value_info if v.type.tensor_type.elem_type}
    values = [known[name] for node in graph.node for name in node.output if name in known]
    del graph.value_info[:]
    graph.value_info.extend(values)
    types = {v.name: v.type.tensor_type.elem_type for v in (*values, *graph.input, *graph.output)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def weighted_nodes(model: ModelProto) -> list[NodeProto]:
    """The MatMul, Gemm and Conv nodes that apply a constant weight to an activation."""
    constants = {tensor.name for tensor in model.graph.initializer}
    weighted = []
    for node in model.graph.node:
        if node.op_type == "Constant" or (
            node.op_type in ("Cast", "Identity", "Transpose") and node.input[0] in constants
        ):
            constants.update(node.output)
        elif node.op_type in ("MatMul", "Gemm", "Conv") and (
            node.input[1] in constants and node.input[0] not in constants
        ):
            weighted.append(node)
    return weighted


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph and the branches and loop bodies within it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def _broken(path: Path, reason: str) -> ServeTuneError:
    return ServeTuneError(
        f"{path} is not a valid ONNX model ({reason}). Export it, or copy it, again."
    )


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise ServeTuneError(
            f"The model's {value.name!r} is not a tensor. Export it with tensors in and out."
        )
    sizes = (d.dim_value if d.dim_value > 0 else None for d in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return TensorSpec(value.name, dtype, tuple(sizes) if tensor.HasField("shape") else None)


def _locations(model: ModelProto) -> set[str]:
    return {
        entry.value
        for graph in all_graphs(model.graph)
        for tensor in graph.initializer
        if uses_external_data(tensor)
        for entry in tensor.external_data
        if entry.key == "location"
    }


def _is_large(tensor: TensorProto) -> bool:
    return uses_external_data(tensor) or math.prod(tensor.dims) > _SMALL_TENSOR


def _bytes(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _name_nodes(graph: GraphProto) -> None:
    taken = {""}
    for index, node in enumerate(graph.node):
        while node.name in taken:
            node.name = f"{node.name or node.op_type}_{index}"
        taken.add(node.name)
