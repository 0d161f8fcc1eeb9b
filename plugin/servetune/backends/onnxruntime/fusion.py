"""Attention as one operator of ONNX Runtime. Whether that is faster depends on the CPU."""

from __future__ import annotations

from pathlib import Path

import onnx_ir
from onnx_ir.passes.common import ShapeInferencePass
from onnxscript.optimizer import optimize
from onnxscript.rewriter.ort_fusions import sdpa, sdpa_via_mha, shape_optimization

from servetune.backends.onnx import graph
from servetune.backends.onnx.rewriting import exact_patterns
from servetune.errors import ServeTuneError


def fuse_attention(source: Path, target: Path) -> None:
    """`source` must be a float graph: quantizing loses the shapes that the patterns need.

    Layer norm and GELU are single operators already. Merging them with the sums before them, as
    onnxscript would, takes kernels that are slower on the CPU.
    """
    model = onnx_ir.from_proto(graph.load_model(source))
    ShapeInferencePass()(model)
    with exact_patterns():
        optimize(model)
        shape_optimization.rules.apply_to_model(model)
        optimize(model)
        if not sdpa.fuse_sdpa(model, apply_shape_inference=True):
            raise ServeTuneError("its attention has no form that can be fused")
        sdpa_via_mha.replace_sdpa_by_mha(model)
        optimize(model)
    graph.save_model(onnx_ir.to_proto(model), target)
