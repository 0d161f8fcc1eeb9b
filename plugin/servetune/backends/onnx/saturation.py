"""One more output of a quantized graph, which says how much of each activation was clipped.

Some clipping is usual: calibration leaves out rare peaks. So the measure is not the highest peak,
but the mean over the channels of how far each one's peak passes the end of the range, in units of
the scale. An input of another kind than the calibration's saturates many channels at once.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from servetune.backends import SATURATION
from servetune.backends.onnx import graph
from servetune.errors import ServeTuneError

_ENDS: dict[int, tuple[int, int]] = {
    TensorProto.UINT8: (0, 255),
    TensorProto.INT8: (-128, 127),
    TensorProto.FLOAT8E4M3FN: (-448, 448),
}
_GIVE_FLOATS = ("MatMul", "Gemm", "Identity")
_KEEP_RANGE = ("MaxPool",)
_STRIDE = 7


def add_guard(path: Path, fused: bool) -> None:
    """Rewrite a graph of opset 18 or later in place. Its external weights stay where they are.

    With `fused`, a tensor between two integer operators is looked at in its quantized form, since
    asking for its floats would part them. There, being at an end counts as half a step past it.
    """
    model = graph.load_model(path, weights=False)
    guard = _Guard(model, path.parent)
    for node in guard.quantizers:
        guard.watch(node, fused)
    if guard.finish():
        path.write_bytes(model.SerializeToString())


class _Guard:
    def __init__(self, model: ModelProto, folder: Path) -> None:
        self._main, self._folder = model.graph, folder
        stated = list(model.graph.value_info)
        graph.infer_types(model)
        self._shapes, self._readers = graph.shapes(model), graph.readers(model)
        del model.graph.value_info[:]
        model.graph.value_info.extend(stated)
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._made_by = {name: node for node in model.graph.node for name in node.output}
        varying = {spec.name for spec in graph.inputs(model)}
        for node in model.graph.node:
            if not varying.isdisjoint(node.input):
                varying.update(node.output)
        self.quantizers = [
            node
            for node in model.graph.node
            if node.op_type == "QuantizeLinear" and node.input[0] in varying
        ]
        self._means: list[str] = []
        self._ends: list[tuple[float, float]] = []
        """Each with the step that leads past it."""

    def watch(self, node: NodeProto, fused: bool) -> None:
        scale, zero = (self._constant(name) for name in node.input[1:3])
        step, origin = (self._scalar(tensor) for tensor in (scale, zero))
        low, high = _ENDS[zero.data_type]
        source = self._made_by.get(node.input[0], NodeProto())
        reads = [self._made_by.get(name, NodeProto()).op_type for name in source.input[:1]]
        if fused and reads == ["DequantizeLinear"] and source.op_type not in _GIVE_FLOATS:
            if source.op_type in _KEEP_RANGE:
                return
            tensor, ends = node.output[0], [(high - 0.5, 1.0)]
            ends += [(low + 0.5, -1.0)] if origin != low else []  # else that end does a Relu
        else:
            tensor = node.input[0]
            ends = [((high + 0.5 - origin) * step, step), ((low - 0.5 - origin) * step, -step)]
            ends = ends[:1] if source.op_type == "Relu" else ends
        users = [user for reader in self._readers[node.output[0]] for user in self._users(reader)]
        rank = len(self._shapes.get(node.input[0], ()))
        if rank < 3 or any(user.op_type in ("MatMul", "Gemm") for user in users):
            tensor, rank = self._add("Flatten", tensor, axis=-1), 2
        axes = self._put([0, *range(2, rank)], np.int64)
        for end, unit in ends:
            reduce, bound = ("ReduceMax", "Max") if unit > 0 else ("ReduceMin", "Min")
            pooled = tensor == node.output[0] and rank > 2
            whole = unit > 0 and any(user.op_type == "Conv" for user in users)
            values = self._pooled(tensor, rank - 2, whole) if pooled else tensor
            peaks = self._add(reduce, values, axes, keepdims=0)
            past = self._add(bound, self._add("Cast", peaks, to=TensorProto.FLOAT), self._put(end))
            self._means.append(self._add("ReduceMean", past))
            self._ends.append((end, unit))

    def _pooled(self, tensor: str, axes: int, whole: bool) -> str:
        """Reducing bytes takes ONNX Runtime as long as convolving them, and pooling does not.

        The peaks of what a convolution reads are found `whole`, and others on a grid of positions.
        """
        sizes = {"kernel_shape": [_STRIDE if whole else 1] * axes, "strides": [_STRIDE] * axes}
        return self._add("MaxPool", tensor, auto_pad="SAME_UPPER" if whole else "VALID", **sizes)

    def _users(self, node: NodeProto) -> list[NodeProto]:
        return self._readers[node.output[0]] if node.output else []

    def finish(self) -> bool:
        if not self._means:
            return False
        ends, steps = map(self._put, zip(*self._ends, strict=True))
        self._add("Div", self._add("Sub", self._add("Concat", *self._means, axis=0), ends), steps)
        self._main.node[-1].output[0] = SATURATION
        size = [len(self._means)]
        self._main.output.append(helper.make_tensor_value_info(SATURATION, TensorProto.FLOAT, size))
        return True

    def _constant(self, name: str) -> TensorProto:
        node = self._made_by.get(name)
        if node is None:
            return self._stored[name]
        if node.op_type == "Constant":
            return node.attribute[0].t
        if node.op_type in ("Cast", "Identity"):
            return self._constant(node.input[0])
        raise ServeTuneError(f"the scale {name} is not a constant, so it cannot be guarded")

    def _scalar(self, tensor: TensorProto) -> float:
        return float(numpy_helper.to_array(tensor, str(self._folder)).astype(np.float64).item())

    def _put(self, value: Any, dtype: type = np.float32) -> str:
        name = f"{SATURATION}_constant_{len(self._main.initializer)}"
        self._main.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{SATURATION}_{len(self._main.node)}"
        self._main.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name
