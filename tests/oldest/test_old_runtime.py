"""What ONNX Runtime 1.19 lacks."""

import pytest

from library import toys
from servetune import CalibrationSet, ServeTuneError, build_engine, collect_ranges


def test_a_model_with_external_weights_is_calibrated(tmp_path):
    inline = toys.mlp(tmp_path / "inline.onnx")
    apart = toys.mlp(tmp_path / "apart.onnx", save_as_external_data=True, location="weights.bin")
    feeds = toys.mlp_feeds(2)
    assert collect_ranges(apart, feeds) == collect_ranges(inline, feeds) != {}


def test_int8_blocks_by_name_says_what_it_needs(tmp_path):
    model, data = toys.mlp(tmp_path / "m.onnx"), CalibrationSet.from_feeds(toys.mlp_feeds(2))
    with pytest.raises(ServeTuneError, match=r"needs onnxruntime 1\.23"):
        build_engine(model, tmp_path / "out.onnx", candidate="int8-blocks", calibration=data)
