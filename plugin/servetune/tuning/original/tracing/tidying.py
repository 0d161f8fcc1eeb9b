"""Giving the legacy exporter's graph the form that the newer one's has."""

from __future__ import annotations

import logging
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from onnxscript.optimizer import optimize

from servetune.backends.onnx import graph
from servetune.errors import one_line

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")

log = logging.getLogger("servetune")


def tidy(source: Path, target: Path) -> bool:
    """Fold constants and find shapes. False, with nothing written, if it uses random numbers."""
    model = ir.load(source)
    optimize(model)
    if any(node.op_type.startswith(_RANDOM) for node in model.graph.all_nodes()):
        return False
    for node in model.graph:
        if node.op_type == "Add" and node.inputs[0].is_initializer():  # a bias comes second
            bias, other = node.inputs
            node.replace_input_with(0, other)
            node.replace_input_with(1, bias)
    NameFixPass()(model)
    ir.save(model, target, external_data=f"{target.name}.data")
    _name_sizes(target)
    return True


def _name_sizes(path: Path) -> None:
    """ONNX's own inference loses the axes at the first Reshape, and later edits go by them."""
    model = graph.load_model(path, weights=False)
    try:
        inferred = SymbolicShapeInference.infer_shapes(graph.skeleton(model), auto_merge=True)
    except Exception as error:  # noqa: BLE001 - it gives up with a bare Exception
        log.info("The export's shapes are not known: %s", one_line(error))
        return
    outputs = {value.name for value in model.graph.output}
    del model.graph.value_info[:]
    model.graph.value_info.extend(v for v in inferred.graph.value_info if v.name not in outputs)
    path.write_bytes(model.SerializeToString())
