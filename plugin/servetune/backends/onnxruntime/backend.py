"""ONNX Runtime on the CPU."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import onnxruntime

from servetune.backends.interface import Backend, Order, Recipe, Source
from servetune.backends.onnx import graph
from servetune.backends.onnx.session import Session
from servetune.backends.onnxruntime.doctor import no_blocks
from servetune.errors import ServeTuneError

_SMOOTHED = Recipe("int8-smoothed", "int8", 2, levelled="smoothed", shares_scales=True)
_FP32 = Recipe("fp32", "fp32")
_DYNAMIC = Recipe("int8-dynamic", "int8", shares_scales=True, unless=("int8",))
_STATIC = Recipe("int8-static", "int8", 4, calibrated=True)
_BLOCKS = Recipe("int8-blocks", "int8", 2, levelled="smoothed", style=("blocks",), unless=("int8",))
_PAIRED = Recipe("int8-paired", "int8", 2, levelled="smoothed", style=("pairs",))
_BALANCED = Recipe("int8-balanced", "int8", 3, calibrated=True, levelled="balanced")


class OnnxRuntime(Backend):
    name, engine_file, endings = "onnxruntime", "model.onnx", (".onnx",)
    recipes = _SMOOTHED, _FP32, _DYNAMIC, _STATIC, _BLOCKS, _PAIRED, _BALANCED

    def release(self) -> str:
        return f"onnxruntime {onnxruntime.__version__}"

    def candidates(self, source: Source, wanted: Collection[str]) -> list[Recipe]:
        from servetune.backends.onnx.weights import not_float32
        from servetune.backends.onnxruntime.by_row import waits_for_weights

        nodes = graph.weighted_nodes(model := graph.load_model(source.graph, weights=False))
        if reason := not_float32(model):
            return [_FP32, _DYNAMIC._replace(impossible=reason)]
        if 2 * sum(node.op_type == "Conv" for node in nodes) > len(nodes):
            return [_FP32, _BALANCED, _STATIC._replace(unless=("int8",))]
        blocks = _BLOCKS._replace(impossible=no_blocks())
        paired = [_PAIRED] if waits_for_weights(model) else []
        small = source.has_few_lines and all(node.op_type != "Conv" for node in nodes)
        static = _STATIC._replace(unless=("int8",) if small else ())
        return [*paired, _SMOOTHED, _FP32, _DYNAMIC, static, blocks]

    def variants(self, recipe: Recipe, source: Source | None = None) -> list[Recipe]:
        fused = recipe._replace(label=f"{recipe.label}+fused", style=(*recipe.style, "fused"))
        return [fused] if source is None or _attends(source.graph) else []

    def build(self, order: Order) -> None:
        from servetune.backends.onnx.quantizing import convert
        from servetune.backends.onnx.saturation import add_guard
        from servetune.backends.onnxruntime.by_row import convert_by_row
        from servetune.backends.onnxruntime.products import in_blocks, in_lines, in_pairs

        recipe, source, engine = order.recipe, order.source, order.engine
        if "blocks" in recipe.style and (reason := no_blocks()):
            raise ServeTuneError(f"{recipe.label} cannot be built: {reason}. Choose another.")
        if "fused" in recipe.style:
            from servetune.backends.onnxruntime.fusion import fuse_attention

            fuse_attention(order.source, source := order.converted)
        spared = recipe.keep_float
        if recipe.quantized and order.ranges is None and not order.one_scale:
            ways = {"blocks": in_blocks, "pairs": in_pairs}
            way = next((ways[word] for word in recipe.style if word in ways), in_lines)
            convert_by_row(source, engine, way, spared)
        else:
            convert(source, engine, recipe.precision, ranges=order.ranges, keep_float=spared)
        if order.ranges is not None and not order.options:
            add_guard(engine, fused=True)

    def load(self, engine: Path, device: str, threads: int) -> Session:
        return Session(engine, threads)


def _attends(model: Path) -> bool:
    nodes = graph.load_model(model, weights=False).graph.node
    weights = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    return any(node.op_type == "MatMul" and node.input[0] in weights for node in nodes)


BACKEND = OnnxRuntime()
