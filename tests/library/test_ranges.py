"""Ranges of activations, and TensorRT calibration caches."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from library import toys
from servetune import (
    CalibrationSet,
    ServeTuneError,
    collect_ranges,
    read_calibration_cache,
    write_calibration_cache,
)
from servetune.tuning.calibration.cache import ranges_from_scales, scales_from_ranges
from servetune.tuning.calibration.histogram import Histogram
from servetune.tuning.calibration.scales import METHODS, narrowed

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@pytest.mark.parametrize("method", METHODS)
def test_all_samples_count_with_three_int64_inputs_of_mixed_lengths(attention, method):
    # Each batch has one word of its own, so each decides some range.
    feeds = [toys.text_feed(length, ids=(length, length + 1)) for length in (7, 19, 64)]
    ranges = collect_ranges(attention, feeds, method, percentile=100)
    for left_out in range(3):
        fewer = feeds[:left_out] + feeds[left_out + 1 :]
        assert collect_ranges(attention, fewer, method, percentile=100) != ranges
    backwards = collect_ranges(attention, feeds[::-1], method, percentile=100)
    assert backwards == ranges


@pytest.mark.parametrize("method", METHODS)
def test_known_extremes_spare_a_pass_and_change_nothing(mlp, method):
    feeds = toys.mlp_feeds(4, size=512)
    extremes = collect_ranges(mlp, feeds)
    assert narrowed(mlp, feeds, extremes, method, 1) == collect_ranges(mlp, feeds, method)
    assert extremes == collect_ranges(mlp, feeds)


def test_max_gives_the_exact_extremes_of_every_activation(mlp):
    x = toys.rows(32)
    ranges = collect_ranges(mlp, toys.mlp_feeds(4))
    first = x @ toys.weights(0, 64, 128)
    assert list(ranges) == ["x", "first", "hidden", "embedding"]
    assert ranges["x"] == (x.min(), x.max())
    assert ranges["hidden"] == pytest.approx((0, first.max()))


def test_the_largest_value_in_the_first_batch_decides_the_scale(mlp):
    feeds = toys.mlp_feeds(20)
    feeds[0]["x"][0, 0] = 500
    assert scales_from_ranges(collect_ranges(mlp, feeds))["x"] == pytest.approx(500 / 127)


@pytest.mark.parametrize("method", ["entropy", "percentile"])
def test_histogram_methods_clip_an_outlier_and_keep_the_bulk(mlp, method):
    feeds = toys.mlp_feeds(64)
    feeds[0]["x"][0, 0] = 50
    assert 3 < collect_ranges(mlp, feeds, method)["x"][1] < 10


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
def test_masks_give_finite_ranges_and_no_scales(tmp_path, method, masked):
    model = toys.attention(tmp_path / "m.onnx", masked)
    ranges = json.loads(
        json.dumps(collect_ranges(model, toys.text_feeds(), method), allow_nan=False)
    )
    assert ranges["masked"][0] < -3e38
    assert {"bias", "masked"} == ranges.keys() - scales_from_ranges(ranges).keys()


@pytest.mark.parametrize("method", METHODS)
def test_nan_infinity_and_absurd_values_are_left_out(mlp, method):
    feeds = toys.mlp_feeds(8)
    bad = [{"x": np.full((1, 64), value, np.float32)} for value in (np.nan, np.inf, 1e30, 1e9)]
    assert collect_ranges(mlp, bad + feeds, method) == collect_ranges(mlp, feeds, method)
    with pytest.raises(ServeTuneError, match="Every calibration batch"):
        collect_ranges(mlp, bad[:3], method)


def test_an_additive_mask_among_the_inputs_is_not_absurd():
    masks = [[0, 0], [0, -np.inf], [0, -3.4e38]]
    batches = CalibrationSet.from_feeds({"mask": np.float32([mask])} for mask in masks)
    assert len(batches.screened()) == 3


# Not `ru_maxrss`, which starts at the parent's.
PRINT_PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def test_memory_at_512_samples_is_about_that_at_16(tmp_path, python):
    # 512 batches hold 128 MiB of inputs, and more of each activation.
    model = toys.mlp(tmp_path / "m.onnx")
    peaks = python(f"""
from servetune import CalibrationSet
from servetune import collect_ranges
for count in (16, 512):
    batches = CalibrationSet.from_random({str(model)!r}, "x:1024x64", batches=count)
    for method in {METHODS}:
        collect_ranges({str(model)!r}, batches, method, threads=1)
    {PRINT_PEAK}
""")
    few, many = map(int, peaks.split())
    assert many - few < 20 * 1024


def test_a_deep_model_takes_about_the_memory_of_a_shallow_one(tmp_path, python):
    # Each activation has 8 MiB.
    for depth in (4, 64):
        nodes = [toys.node("Sin", f"x{n}", f"x{n + 1}") for n in range(depth)]
        kind = toys.FLOAT, [2048, 1024]
        toys.save(tmp_path / f"{depth}.onnx", nodes, {"x0": kind}, {f"x{depth}": kind})
    peaks = python(f"""
import numpy as np
from servetune import collect_ranges
for depth in (4, 64):
    collect_ranges(f"{tmp_path}/{{depth}}.onnx", [{{"x0": np.ones((2048, 1024), np.float32)}}])
    {PRINT_PEAK}
""")
    shallow, deep = map(int, peaks.split())
    assert deep - shallow < 50 * 1024


def test_bad_requests_are_errors(mlp):
    with pytest.raises(ServeTuneError, match="one of max, entropy, percentile"):
        collect_ranges(mlp, toys.mlp_feeds(1), "mse")
    with pytest.raises(ServeTuneError, match="from 50 to 100"):
        collect_ranges(mlp, toys.mlp_feeds(1), "percentile", percentile=0.9999)
    with pytest.raises(ServeTuneError, match="batch 1 does not run"):
        collect_ranges(mlp, [*toys.mlp_feeds(1), {"x": np.ones((1, 3), np.float32)}])


@quick
@given(st.integers(0, 2**32), st.floats(50, 100), st.floats(1e-3, 1e3))
def test_a_percentile_is_within_a_bin_of_the_true_one(seed, percentile, size):
    values = (np.random.default_rng(seed).exponential(size, 2000)).astype(np.float32)
    histogram = Histogram(float(values.max()))
    for part in np.split(values, 4):
        histogram.add(part)
    expected = np.percentile(values, percentile, method="inverted_cdf")
    assert histogram.percentile(percentile) == pytest.approx(
        expected, abs=float(values.max()) / 2000
    )
    assert np.median(values) < histogram.entropy() <= values.max() * 1.0001


@quick
@given(
    st.dictionaries(
        st.sampled_from(["x", "input:0", "(Unnamed Layer* 3) [Shuffle]_output", "/a/b: c"]),
        st.floats(0, 1e6, width=32),
        min_size=1,
    )
)
def test_a_cache_gives_back_its_scales(tmp_path_factory, scales):
    path = tmp_path_factory.mktemp("cache") / "scales.cache"
    write_calibration_cache(path, scales)
    assert read_calibration_cache(path) == scales


def test_scales_and_ranges_convert_both_ways():
    assert ranges_from_scales(scales_from_ranges({"x": (-1.0, 254.0)})) == {"x": (-254, 254)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cache_as_tensorrt_and_then_an_editor_wrote_it(tmp_path, encoding):
    text = "TRT-8601-MinMaxCalibration\r\nx: 3F800000 \r\nmask: 7f800000\r\n\r\n"
    (tmp_path / "c").write_bytes(text.encode(encoding))
    assert read_calibration_cache(tmp_path / "c") == {"x": 1.0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a calibration cache"),
        ("x: 3f800000\ny: 3f800000", "not a calibration cache"),
        ("TRT-8601-EntropyCalibration2\nx: 3f80", "line 2"),
        ("TRT-8601-EntropyCalibration2\nx: bf800000", "line 2"),
    ],
)
def test_a_broken_cache_is_an_error(tmp_path, text, message):
    (tmp_path / "c").write_text(text)
    with pytest.raises(ServeTuneError, match=message):
        read_calibration_cache(tmp_path / "c")


@pytest.mark.usefixtures("modelopt")
def test_modelopt_reads_the_cache(tmp_path):
    from modelopt.onnx.quantization.calib_utils import import_scales_from_calib_cache

    write_calibration_cache(tmp_path / "c", {"x": 0.5})
    assert import_scales_from_calib_cache(str(tmp_path / "c")) == {"x_scale": 0.5}
