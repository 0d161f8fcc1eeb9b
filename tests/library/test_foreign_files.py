"""ONNX files as other tools write them: in an old opset, or in another float."""

from types import SimpleNamespace

import numpy as np
import pytest

from library import toys
from servetune import CalibrationSet, backends, build_engine


@pytest.mark.parametrize("opset", [9, 11])
@pytest.mark.parametrize("calibrated", [True, False])
def test_an_old_opset_is_converted_for_int8(tmp_path, opset, calibrated):
    model, rows = toys.mlp(tmp_path / "m.onnx", opset=opset), toys.mlp_feeds(50)
    before, data = model.read_bytes(), CalibrationSet.from_feeds(rows)
    given = {"calibration" if calibrated else "validation": data}
    result = build_engine(model, tmp_path / "out" / "engine.onnx", precision="int8", **given)
    assert result.verdict == "pass" and model.read_bytes() == before


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_candidates_that_cannot_quantize_a_dtype_name_it(tmp_path, backend):
    graph = toys.mlp(tmp_path / "m.onnx", dtype=np.float16)
    source = SimpleNamespace(graph=graph, has_few_lines=False)
    (recipe,) = (r for r in backends.get(backend).candidates(source, ()) if r.quantized)
    assert "float16" in recipe.impossible and ".float()" in recipe.impossible
