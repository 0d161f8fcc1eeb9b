"""Every way to make a calibration set, but for folders."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from torch.utils.data import DataLoader, TensorDataset

from library import toys
from library.toys import FLOAT, INT64
from servetune import CalibrationSet, ServeTuneError
from servetune.tuning.calibration.arrays import parse_shapes


class Nested(torch.nn.Module):
    def forward(self, x, batch=None, scale=1.0, **extra):
        return x


@pytest.fixture
def unet(tmp_path):
    inputs = {"sample": (FLOAT, ["n", 4, "h", "w"]), "timestep": (INT64, ["t"])}
    return toys.passthrough(tmp_path / "unet.onnx", **inputs)


def test_samples_are_named_by_their_path_in_forward():
    x = torch.ones(2, 3)
    sample = ((x, {"images": [x, x]}), {"mask": x, "scale": 2.0})
    (feed,) = CalibrationSet.from_samples([sample], Nested())
    assert list(feed) == ["x", "batch.images.0", "batch.images.1", "mask"]


def test_samples_are_named_by_the_inputs_of_an_onnx_model(attention):
    feed = toys.text_feed(7)
    ids, mask, types = map(torch.from_numpy, feed.values())
    samples = [
        ((ids, mask, types), {}),
        ((ids,), {"token_type_ids": types, "attention_mask": mask}),
        (({"attention_mask": mask, "token_type_ids": types, "input_ids": ids},), {}),
    ]
    for found in CalibrationSet.from_samples(samples, attention):
        np.testing.assert_equal(found, feed)


def test_samples_are_copied(mlp):
    x = torch.ones(1, 64, requires_grad=True)
    batches = CalibrationSet.from_samples([((x,), {})], mlp)
    x.data.zero_()
    assert batches.get_first()["x"].all()


def test_batches_of_2_1_and_4_join_into_7_and_an_empty_sample_is_skipped(mlp):
    parts = np.split(toys.rows(7), [2, 3])
    samples = [((), {}), *(((part,), {}) for part in parts)]
    batches = CalibrationSet.from_samples(samples, mlp)
    assert len(batches) == 3
    np.testing.assert_array_equal(batches.joined()["x"], toys.rows(7))


def test_every_shape_is_kept_and_counted():
    batches = CalibrationSet.from_feeds([*toys.text_feeds(), toys.text_feed(19)])
    counts = [(shapes["input_ids"], count) for shapes, count in batches.shape_counts()]
    assert counts == [((2, 19), 2), ((2, 7), 1), ((2, 64), 1)]
    with pytest.raises(ServeTuneError, match="cannot be joined"):
        batches.joined()


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        ([((), {})], "no samples"),
        ([((torch.ones(0, 64),), {})], "a batch of 0"),
        ([(("text",), {})], "has no tensor"),
        ([torch.ones(2, 64)], r"not \(args, kwargs\)"),
    ],
)
@pytest.mark.parametrize("by_module", [False, True])
def test_unusable_samples_are_errors(mlp, samples, message, by_module):
    with pytest.raises(ServeTuneError, match=message):
        CalibrationSet.from_samples(samples, Nested() if by_module else mlp)


def test_arrays_with_different_leading_sizes_make_the_same_steps(unet):
    data = {"sample": np.zeros((1024, 4, 8, 8), np.float32), "timestep": np.arange(512)}
    batches = CalibrationSet.from_arrays(data, unet, "sample:2x4x8x8,timestep:1")
    assert batches.shape_counts() == [({"sample": (2, 4, 8, 8), "timestep": (1,)}, 512)]
    assert batches[511]["timestep"].tolist() == [511]


def test_an_input_that_is_not_named_takes_its_step_from_the_model(tmp_path, mlp):
    assert len(CalibrationSet.from_arrays(toys.rows(12), mlp)) == 12
    fixed = toys.mlp(tmp_path / "fixed.onnx", batch=4)
    assert len(CalibrationSet.from_arrays(torch.from_numpy(toys.rows(12)), fixed)) == 3
    with pytest.raises(ServeTuneError, match="13 rows in steps of 4"):
        CalibrationSet.from_arrays(toys.rows(13), fixed)


def test_a_short_last_step_is_kept(mlp):
    batches = CalibrationSet.from_arrays(toys.rows(10), mlp, {"x": (4, 64)})
    assert [len(feed["x"]) for feed in batches] == [4, 4, 2]


def test_a_scalar_input_gets_one_value_a_step(tmp_path):
    model = toys.passthrough(tmp_path / "m.onnx", x=(FLOAT, ["n", 64]), t=(INT64, []))
    batches = CalibrationSet.from_arrays({"x": toys.rows(3), "t": np.arange(3)}, model)
    assert [(feed["t"].shape, feed["t"].item()) for feed in batches] == [((), i) for i in range(3)]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ("sample:2x4x8x8,timestep:2", "same whole number of steps"),
        ("sample:2x4x9x9", "agree on every axis"),
        ("sampel:2x4x8x8", "'sampel' but the model takes sample, timestep"),
        ("sample:0x4x8x8", "a batch of 0"),
        ("sample:2,4,8,8", "a name and its sizes"),
        ("timestep:1,timestep:1", "twice"),
    ],
)
def test_bad_shapes_are_errors(unet, shapes, message):
    data = {"sample": np.zeros((8, 4, 8, 8), np.float32), "timestep": np.arange(4)}
    with pytest.raises(ServeTuneError, match=message):
        CalibrationSet.from_arrays(data, unet, shapes)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(
    st.dictionaries(
        st.sampled_from(["x", "input:0", "batch.ids.1", "a/b"]),
        st.lists(st.integers(1, 999), min_size=1, max_size=4).map(tuple),
    ),
    st.sampled_from(["x", "X", " x "]),
    st.sampled_from([",", ", "]),
)
def test_shapes_are_read_as_they_were_written(shapes, times, comma):
    text = comma.join(f"{name}:{times.join(map(str, shape))}" for name, shape in shapes.items())
    assert parse_shapes(text) == shapes


@pytest.mark.parametrize("labelled", [False, True])
def test_a_data_loader_with_or_without_labels(mlp, labelled):
    x = torch.from_numpy(toys.rows(10))
    loader = DataLoader(TensorDataset(x, torch.arange(10)) if labelled else x, batch_size=4)
    np.testing.assert_array_equal(CalibrationSet.from_iterable(loader, mlp).joined()["x"], x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda feed: {"labels": np.ones(2), **feed},
        lambda feed: (dict(reversed(feed.items())), np.ones(2)),
        lambda feed: (tuple(feed.values()), ["cat", "dog"]),
    ],
)
def test_a_generator_is_read_once_and_the_set_many_times(attention, wrap):
    batches = CalibrationSet.from_iterable(map(wrap, toys.text_feeds()), attention)
    for _ in range(2):
        np.testing.assert_equal(list(batches), toys.text_feeds())


def test_an_endless_iterable_ends_at_max_batches(mlp):
    endless = itertools.repeat(toys.rows(1))
    assert len(CalibrationSet.from_iterable(endless, mlp, max_batches=5)) == 5


def test_a_batch_with_the_wrong_keys_is_an_error(mlp):
    with pytest.raises(ServeTuneError, match="'image' but the model takes x"):
        CalibrationSet.from_iterable([{"image": toys.rows(1)}], mlp)


def test_random_data_is_seeded_and_marked(unet):
    first, again, other = (
        CalibrationSet.from_random(unet, "timestep:3", seed=s) for s in (1, 1, 2)
    )
    assert first.random and not CalibrationSet.from_feeds(first).random
    assert first.shape_counts() == [({"sample": (1, 4, 1, 1), "timestep": (3,)}, 8)]
    np.testing.assert_equal(list(first), list(again))
    assert (first[0]["sample"] != other[0]["sample"]).all()


def test_a_set_is_a_reader():
    feeds = toys.mlp_feeds(2)
    reader = CalibrationSet.from_feeds(feeds)
    assert isinstance(reader, CalibrationDataReader)
    read = [reader.get_next(), reader.get_first(), reader.get_next(), reader.get_next()]
    np.testing.assert_equal(read, [feeds[0], feeds[0], feeds[1], None])
    reader.rewind()
    np.testing.assert_equal(reader.get_next(), feeds[0])


def test_onnx_runtime_calibrates_from_a_set(attention, tmp_path):
    reader = CalibrationSet.from_feeds(toys.text_feeds())
    names = ["q_node", "k_node", "v_node"]
    quantize_static(attention, tmp_path / "q.onnx", reader, nodes_to_quantize=names)
    assert toys.error(attention, tmp_path / "q.onnx", toys.text_feed(19)) < 0.05


@pytest.mark.usefixtures("modelopt")
def test_modelopt_calibrates_from_a_set(mlp, tmp_path, python):
    # In a process of its own, because ModelOpt patches ONNX Runtime's quantizer for good.
    python(
        "from modelopt.onnx.quantization import quantize; from servetune import CalibrationSet;"
        f"quantize({str(mlp)!r}, calibration_method='max', calibration_eps=['cpu'],"
        f"calibration_data_reader=CalibrationSet.from_random({str(mlp)!r}, 'x:16x64'))"
    )
    assert toys.ops(tmp_path / "mlp.quant.onnx")["QuantizeLinear"] > 0
