"""A handler that holds an ONNX Runtime session is tuned like one that holds a module."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper, parser

from servetune.model.discovery import find_modules

GRAPH = """
<ir_version: 6, opset_import: ["" : 11]>
scorer (float[rows, 8] x, float[rows, 3] bias) => (float[rows, 3] logits, float[rows] total) {
    product = MatMul(x, weight)
    logits = Add(product, bias)
    total = ReduceSum<axes = [1], keepdims = 0>(logits)
}
"""


def model(seed=0):
    proto = parser.parse_model(GRAPH)
    weight = np.random.default_rng(seed).normal(size=(8, 3)).astype(np.float32)
    proto.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "x:0"
    return proto


@pytest.mark.parametrize("from_file", [True, False])
def test_an_old_opset_is_tuned_and_every_form_of_call_keeps_its_answer(rig, tmp_path, from_file):
    onnx.save(model(), file := tmp_path / "model.onnx")

    def holder():
        return SimpleNamespace(
            model=onnxruntime.InferenceSession(file if from_file else file.read_bytes())
        )

    worker, plain, draw = rig(holder), holder().model, np.random.default_rng(0)
    session = worker.holder.model

    def feed(rows=1):
        return {
            name: draw.normal(size=(rows, width)).astype(np.float32)
            for name, width in (("x:0", 8), ("bias", 3))
        }

    def check(*call):
        worker.answered_by = "original"
        for found, expected in zip(session.run(*call), plain.run(*call)):
            assert type(found) is np.ndarray
            np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)
        return worker.answered_by

    worker.model = session.run
    engine = worker.tune(make=lambda: ((None, feed()), {}))["engine"]["id"]
    assert check(None, feed()) == check(["total"], feed(3)) == check([], feed()) == engine
    assert check(None, {name: array[:, ::-1] for name, array in feed().items()}) == "original"
    assert check(None, feed(), onnxruntime.RunOptions()) == "original"
    for call in [(["other"], feed()), (None, feed() | {"x:0": np.ones((1, 7), np.float32)})]:
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            session.run(*call)


def test_other_weights_are_another_model_and_a_module_comes_first():
    def holder(seed, **more):
        session = onnxruntime.InferenceSession(model(seed).SerializeToString())
        return SimpleNamespace(session=session, **more)

    first, second = (find_modules([holder(seed)], None)["session"] for seed in (0, 1))
    assert not first.checksum.equal(second.checksum)
    both = holder(0, model=torch.nn.Linear(2, 2))
    assert list(find_modules([both], None)) == ["model"] and "run" not in vars(both.session)
