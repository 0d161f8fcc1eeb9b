"""The output that says how much a quantized graph has clipped."""

import numpy as np
import pytest
import torch

from servetune import Profile, collect_ranges
from servetune.backends import SATURATION
from servetune.backends.onnx import graph
from servetune.backends.onnx import quantizing as for_onnxruntime
from servetune.backends.onnx.saturation import add_guard
from servetune.backends.onnx.session import open_session
from support import zoo


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    path, draw = tmp_path_factory.mktemp("image") / "float.onnx", torch.Generator().manual_seed(0)
    calls = [zoo.Image.call(draw)[0] for _ in range(32)]
    torch.onnx.export(zoo.make("Image"), calls[0], path, input_names=["x"], opset_version=20)
    feeds = [{"x": pixels.numpy()} for (pixels,) in calls]
    return path, feeds, collect_ranges(path, feeds)


@pytest.mark.parametrize("fused", [True, False])
def test_it_grows_past_either_end_and_changes_no_answer(image, tmp_path, fused):
    (source, feeds, ranges), path = image, tmp_path / "int8.onnx"
    for_onnxruntime.convert(source, path, "int8", ranges=ranges)
    (before,) = open_session(path, 1).run(None, feeds[0])
    add_guard(path, fused)
    session = open_session(path, 1)
    after, usual = session.run(None, feeds[0])
    np.testing.assert_allclose(after, before, atol=0.02)
    for level in (-9, 9):
        clipped = session.run(None, {"x": np.full_like(feeds[0]["x"], level)})[1]
        assert clipped.max() > 100 * max(usual[:2].max(), 0.01)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_tensorrt_builds_a_graph_that_has_it(image, tmp_path, precision):
    pytest.importorskip("tensorrt_rtx")
    from servetune.backends.tensorrt.build import BuildOptions, build_plan
    from servetune.backends.tensorrt.convert import convert

    (source, _, ranges), path = image, tmp_path / "quantized.onnx"
    convert(source, path, precision, ranges=ranges)
    add_guard(path, fused=False)
    assert graph.outputs(graph.load_model(path))[-1].name == SATURATION
    profile = Profile().add("x", *[(1, 3, 16, 16)] * 3)
    build_plan(path, tmp_path / "model.plan", [profile], BuildOptions())
    assert (tmp_path / "model.plan").stat().st_size > 0
