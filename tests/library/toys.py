"""Small seeded ONNX models, and ways to run and inspect them."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from servetune.versions import zip_equal

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), [output], f"{output}_node", **attributes)


def save(path, nodes, inputs, outputs, constants=None, opset=20, **saving) -> Path:
    """`inputs` and `outputs` map names to (element type, shape)."""
    graph = helper.make_graph(
        nodes,
        "toy",
        [helper.make_tensor_value_info(name, *spec) for name, spec in inputs.items()],
        [helper.make_tensor_value_info(name, *spec) for name, spec in outputs.items()],
        [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    onnx.save(model, path, **saving)
    return path


def weights(seed, *shape, dtype=np.float32, fan_in=None):
    values = np.random.default_rng(seed).standard_normal(shape)
    return (values / np.sqrt(fan_in or shape[0])).astype(dtype)


def mlp(path, batch="batch", dtype=np.float32, **saving) -> Path:
    """x (batch, 64) -> embedding (batch, 64), by a MatMul and a Gemm."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        node("MatMul", "x w1", "first"),
        node("Relu", "first", "hidden"),
        node("Gemm", "hidden w2 b2", "embedding", transB=1),
    ]
    shapes = {"w1": (64, 128), "w2": (64, 128), "b2": (64,)}
    constants = {k: weights(i, *s, dtype=dtype) for i, (k, s) in enumerate(shapes.items())}
    io = (kind, [batch, 64])
    return save(path, nodes, {"x": io}, {"embedding": io}, constants, **saving)


def rows(count, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal((count, 64)).astype(dtype)


def mlp_feeds(batches, size=8, seed=0):
    return [{"x": part} for part in np.split(rows(batches * size, seed), batches)]


def passthrough(path, **inputs) -> Path:
    nodes = [node("Identity", name, f"{name}_out") for name in inputs]
    return save(path, nodes, inputs, {f"{name}_out": spec for name, spec in inputs.items()})


def attention(path, masked=-np.inf) -> Path:
    """Self-attention over three int64 inputs, with a mask of `(1 - mask) * masked` or a Where."""
    masking = (
        [
            node("Cast", "mask3 ", "keep", to=TensorProto.BOOL),
            node("Where", "keep zero low", "bias"),
        ]
        if np.isinf(masked)
        else [
            node("Cast", "mask3", "keep", to=FLOAT),
            node("Sub", "one keep", "drop"),
            node("Mul", "drop low", "bias"),
        ]
    )
    nodes = [
        node("Gather", "words input_ids", "word"),
        node("Gather", "types token_type_ids", "type"),
        node("Add", "word type", "tokens"),
        node("Unsqueeze", "attention_mask axis", "mask3"),
        *masking,
        *(node("MatMul", f"tokens w{part}", part) for part in "qkv"),
        node("Transpose", "k", "kt", perm=[0, 2, 1]),
        node("MatMul", "q kt", "scores"),
        node("Add", "scores bias", "masked"),
        node("Softmax", "masked", "attended", axis=-1),
        node("MatMul", "attended v", "context"),
        node("MatMul", "context wo", "mixed"),
        node("Add", "mixed tokens", "hidden"),
    ]
    constants = {
        "words": weights(0, 100, 64, fan_in=1),
        "types": weights(1, 2, 64),
        "wq": weights(2, 64, 64, fan_in=4096),
        **{f"w{part}": weights(seed, 64, 64) for seed, part in enumerate("kvo", 3)},
        "axis": np.array([1]),
        **{k: np.array(v, np.float32) for k, v in {"zero": 0, "one": 1, "low": masked}.items()},
    }
    inputs = dict.fromkeys(TEXT_INPUTS, (INT64, ["batch", "length"]))
    return save(path, nodes, inputs, {"hidden": (FLOAT, ["batch", "length", 64])}, constants)


def text_feed(length, size=2, seed=0, ids=(1, 100)):
    mask = np.ones((size, length), np.int64)
    mask[-1, length // 2 + 1 :] = 0
    tokens = np.random.default_rng([seed, length]).integers(*ids, (size, length))
    return dict(zip_equal(TEXT_INPUTS, (tokens * mask, mask, np.zeros_like(mask))))


def text_feeds(repeats=1, size=2):
    return [text_feed(length, size, seed) for seed in range(repeats) for length in (7, 19, 64)]


def resnet(path) -> Path:
    """A stem, one residual block and a head, on (batch, 32, 8, 8)."""
    same = {"pads": [1] * 4, "kernel_shape": [3, 3]}
    nodes = [
        node("Conv", "image w0 b", "stem", **same),
        node("Relu", "stem", "block_in"),
        node("Conv", "block_in w1 b", "conv1", **same),
        node("Clip", "conv1 zero six", "clipped"),
        node("Conv", "clipped w2 b", "conv2", **same),
        node("Add", "conv2 block_in", "sum"),
        node("Relu", "sum", "block_out"),
        node("GlobalAveragePool", "block_out", "pooled"),
        node("Flatten", "pooled", "flat"),
        node("Gemm", "flat head b", "features", transB=1),
    ]
    constants = {f"w{i}": weights(i, 32, 32, 3, 3, fan_in=288) for i in range(3)}
    constants |= {"b": weights(3, 32), "head": weights(4, 32, 32)}
    constants |= {"zero": np.array(0, np.float32), "six": np.array(6, np.float32)}
    image, features = (FLOAT, ["batch", 32, 8, 8]), (FLOAT, ["batch", 32])
    return save(path, nodes, {"image": image}, {"features": features}, constants)


def image_feeds(batches=4):
    return [{"image": weights(seed, 4, 32, 8, 8, fan_in=1)} for seed in range(batches)]


def session(path, optimize=True, optimized_to=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimized_to:
        options.optimized_model_filepath = str(optimized_to)
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def error(source, converted, feed, optimize=True) -> float:
    """The error of the first output, relative to its size."""
    expected = session(source).run(None, feed)[0]
    found = session(converted, optimize).run(None, feed)[0]
    assert found.dtype == expected.dtype
    expected, found = expected.astype(float), found.astype(float)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def ops(path) -> Counter:
    return Counter(n.op_type for n in onnx.load(path, load_external_data=False).graph.node)


def kernels(path) -> Counter:
    """The operators that ONNX Runtime really runs."""
    optimized = path.with_suffix(".optimized")
    session(path, optimized_to=optimized)
    return Counter(n.op_type for n in onnx.load(optimized, format="protobuf").graph.node)


def activation_scales(path) -> dict[str, float]:
    """The scale of each quantized activation, by the name that its scale has in the graph."""
    graph = onnx.load(path).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return {
        n.input[1].split("_scale")[0].removesuffix("_branch"): float(constants[n.input[1]])
        for n in graph.node
        if n.op_type == "QuantizeLinear" and n.input[0] not in constants
    }


def write_batches(folder, feeds) -> Path:
    folder.mkdir()
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index:04}.npz", **feed)
    return folder
