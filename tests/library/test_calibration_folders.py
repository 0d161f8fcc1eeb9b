"""Calibration sets from files: what is read, what is passed over and what is refused."""

import io
import zipfile

import numpy as np
import pytest
from numpy.lib import format as npy

from library import toys
from servetune import CalibrationLimits, CalibrationSet, ServeTuneError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "batches").mkdir()
    return tmp_path / "batches"


def test_npy_files_in_natural_order_among_strays(mlp, folder):
    for name, size in {"b10.NPY": 3, "b2.npy": 2, "B1.Npy": 1}.items():
        with (folder / name).open("wb") as file:
            np.save(file, toys.rows(size))
    for stray in ("README.txt", ".DS_Store", "._b2.npy", "Thumbs.db"):
        (folder / stray).write_text("not an array")
    (folder / "old.npz").mkdir()
    assert [len(feed["x"]) for feed in CalibrationSet.from_folder(folder, mlp)] == [1, 2, 3]


def test_npz_files_of_mixed_shapes(attention, tmp_path):
    folder = toys.write_batches(tmp_path / "text", toys.text_feeds())
    np.testing.assert_equal(list(CalibrationSet.from_folder(folder, attention)), toys.text_feeds())


def test_unnamed_big_endian_and_fortran_arrays(mlp, folder):
    np.savez_compressed(folder / "0.npz", np.asfortranarray(toys.rows(2).astype(">f4")))
    (feed,) = CalibrationSet.from_folder(folder, mlp)
    assert feed["x"].dtype == np.float32
    np.testing.assert_array_equal(feed["x"], toys.rows(2))


def test_files_are_read_when_they_are_needed(mlp, folder):
    np.save(folder / "0.npy", toys.rows(1))
    batches = CalibrationSet.from_folder(folder, mlp)
    np.save(folder / "0.npy", toys.rows(5))
    assert len(batches.get_first()["x"]) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": np.ones((2, 7), np.float32)}, "is float32 but.*int64.*--cast input_ids"),
        ({"input_ids": np.ones(7, np.int64)}, r"shape \(7,\) but the model takes \(\?, \?\)"),
        ({"input_ids": np.ones((0, 7), np.int64)}, "a batch of 0"),
        ({"input_ids": np.array([[{}]], object)}, "pickled objects are never read"),
        ({"labels": np.ones(2)}, "has 'labels' but the model takes input_ids"),
        ({"input_ids": None}, "lacks 'input_ids'"),
    ],
)
def test_a_file_that_does_not_fit_the_model_is_named(attention, folder, change, message):
    feed = {k: v for k, v in (toys.text_feed(7) | change).items() if v is not None}
    np.savez(folder / "0007.npz", **feed)
    with pytest.raises(ServeTuneError, match=f"0007.npz.*{message}"):
        CalibrationSet.from_folder(folder, attention)


def test_one_array_cannot_feed_several_inputs(attention, folder):
    np.save(folder / "0.npy", np.ones((1, 7), np.int64))
    with pytest.raises(ServeTuneError, match="is one array but the model takes"):
        CalibrationSet.from_folder(folder, attention)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.float32])
def test_safe_casts_on_request(attention, folder, dtype):
    feed = toys.text_feed(7)
    np.savez(folder / "0.npz", **feed | {"input_ids": feed["input_ids"].astype(dtype)})
    (found,) = CalibrationSet.from_folder(folder, attention, cast=["input_ids"])
    assert found["input_ids"].dtype == np.int64
    np.testing.assert_equal(found, feed)


@pytest.mark.parametrize("value", [np.float32(1.5), np.float32("nan"), np.uint64(2**63)])
def test_a_cast_that_changes_a_value_is_refused(attention, folder, value):
    np.savez(folder / "0.npz", **toys.text_feed(7) | {"input_ids": np.full((2, 7), value)})
    with pytest.raises(ServeTuneError, match="would change"):
        list(CalibrationSet.from_folder(folder, attention, cast=True))


def test_float64_may_be_rounded_but_not_overflow(mlp, folder):
    np.save(folder / "0.npy", np.full((1, 64), 0.1))
    np.save(folder / "1.npy", np.full((1, 64), 1e300))
    batches = CalibrationSet.from_folder(folder, mlp, cast=True)
    assert batches[0]["x"][0, 0] == np.float32(0.1)
    with pytest.raises(ServeTuneError, match="1e\\+300"):
        batches[1]


def test_default_limits():
    assert CalibrationLimits() == CalibrationLimits(512, 128 * 2**20, 32_000_000, 512 * 2**20)


@pytest.mark.parametrize(
    ("limit", "enough"), [("batches", 2), ("batch_bytes", 1024), ("tensor_elements", 256)]
)
def test_each_limit_is_adjustable(mlp, tmp_path, limit, enough):
    folder = toys.write_batches(tmp_path / "data", toys.mlp_feeds(2, size=4))
    assert CalibrationSet.from_folder(folder, mlp, limits=CalibrationLimits(**{limit: enough}))
    with pytest.raises(ServeTuneError, match=f"raise {limit}"):
        CalibrationSet.from_folder(folder, mlp, limits=CalibrationLimits(**{limit: enough - 1}))


def test_the_limit_on_the_graph_leaves_external_weights_aside(mlp, tmp_path):
    folder = toys.write_batches(tmp_path / "data", toys.mlp_feeds(1))
    limits = CalibrationLimits(graph_bytes=10_000)
    external = toys.mlp(tmp_path / "external.onnx", save_as_external_data=True, location="w.bin")
    assert CalibrationSet.from_folder(folder, external, limits=limits)
    with pytest.raises(ServeTuneError, match="raise graph_bytes"):
        CalibrationSet.from_folder(folder, mlp, limits=limits)


def test_limits_are_checked_before_the_data_is_read(mlp, folder):
    header = io.BytesIO()
    npy.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 64)}
    )
    with zipfile.ZipFile(folder / "0.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ServeTuneError, match="64,000,000,000 elements"):
        CalibrationSet.from_folder(folder, mlp)


@pytest.mark.parametrize("name", ["0.npy", "0.npz"])
@pytest.mark.parametrize("kept", [0, 20, 300])
def test_a_truncated_file_is_named(mlp, folder, name, kept):
    (np.save if name.endswith("y") else np.savez)(folder / name, toys.rows(4))
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    with pytest.raises(ServeTuneError, match=f"{name} cannot be read"):
        list(CalibrationSet.from_folder(folder, mlp))


def test_an_empty_or_missing_folder(mlp, folder):
    with pytest.raises(ServeTuneError, match="has no"):
        CalibrationSet.from_folder(folder, mlp)
    with pytest.raises(ServeTuneError, match="does not exist"):
        CalibrationSet.from_folder(folder / "missing", mlp)
