"""What ONNX Runtime 1.19 cannot do by itself."""

from library import toys
from servetune import collect_ranges


def test_a_model_with_external_weights_is_calibrated(tmp_path):
    inline = toys.mlp(tmp_path / "inline.onnx")
    apart = toys.mlp(tmp_path / "apart.onnx", save_as_external_data=True, location="weights.bin")
    feeds = toys.mlp_feeds(2)
    assert collect_ranges(apart, feeds) == collect_ranges(inline, feeds) != {}
