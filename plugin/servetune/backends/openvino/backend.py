"""OpenVINO on the CPU. It is optional, and races ONNX Runtime."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from servetune.backends.interface import Backend, Order, Recipe, Source
from servetune.backends.onnx import graph
from servetune.backends.openvino import library
from servetune.backends.openvino.engine import CompiledModel

_BF16 = Recipe("openvino-bf16", "bf16", 2)
_WEIGHTS = Recipe("openvino-int8-weights", "int8", 2)
_CALIBRATED = Recipe("openvino-int8", "int8", 4, calibrated=True)
_BALANCED = Recipe("openvino-int8-balanced", "int8", 3, calibrated=True, levelled="balanced")


class OpenVino(Backend):
    name, engine_file, endings = "openvino", "model.xml", (".xml",)
    recipes = _BF16, _WEIGHTS, _CALIBRATED, _BALANCED

    def release(self) -> str:
        return library.release()

    def candidates(self, source: Source, wanted: Collection[str]) -> list[Recipe]:
        from servetune.backends.onnx.weights import not_float32
        from servetune.backends.openvino.convert import needs_64_bits

        if needs_64_bits(source.graph):
            reason = "the model computes with 64-bit values, which OpenVINO holds in 32 bits"
            return [recipe._replace(impossible=reason) for recipe in (_BF16, _WEIGHTS)]
        nodes = graph.weighted_nodes(model := graph.load_model(source.graph, weights=False))
        convolutional = 2 * sum(node.op_type == "Conv" for node in nodes) > len(nodes)
        small = source.has_few_lines and all(node.op_type != "Conv" for node in nodes)
        static = _CALIBRATED._replace(unless=("int8",) if small else ())
        quantized = [_BALANCED] if convolutional else [_WEIGHTS, static]
        if why := not_float32(model):
            quantized = [quantized[0]._replace(impossible=why)]
        if library.has_bf16():
            return [_BF16, *quantized]
        lacking = _BF16._replace(impossible="it needs a CPU with AVX-512 BF16")
        return [lacking, *quantized] if "bf16" in wanted else quantized

    def build(self, order: Order) -> None:
        from servetune.backends.openvino.convert import convert

        convert(order)

    def load(self, engine: Path, device: str, threads: int) -> CompiledModel:
        return CompiledModel(engine, threads)


BACKEND = OpenVino()
