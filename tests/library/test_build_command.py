"""`servetune build`, and what importing the package costs."""

import json
import subprocess
import sys

import numpy as np
import pytest

import servetune
from library import toys
from servetune import Profile, ServeTuneError, write_calibration_cache
from servetune.control.profile_text import parse_profiles

ROWS = Profile().add("input:0", (1, 64), (8, 64), (32, 64))


@pytest.fixture
def data(tmp_path):
    return toys.write_batches(tmp_path / "calibration", toys.mlp_feeds(50))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "engine.onnx"


def test_a_folder_with_progress_and_the_gate(command, mlp, data, out):
    saved = out.with_name("saved.onnx")
    said = command(
        mlp, "--calibration", data, "--precision", "INT8", "-o", out, "--save-onnx", saved
    )
    for words in ("Calibrating on", "Converting to int8", "Gate: pass", "embedding.cosine"):
        assert words in said
    assert toys.ops(saved) == toys.ops(out)


def test_one_file_cut_by_shapes_and_cast(command, mlp, tmp_path, out):
    np.savez(tmp_path / "all.npz", x=toys.rows(40, dtype=np.float64))
    arguments = [mlp, "--calibration", tmp_path / "all.npz", "--precision", "int8", "-o", out]
    with pytest.raises(ServeTuneError, match="--cast x"):
        command(*arguments)
    said = command(*arguments, "--cast", "x", "--shapes", "x:8x64")
    assert "Gate: undecided, calibration saw all 40 rows" in said


def test_random_data_and_a_gate_that_is_off_are_said(command, mlp, data, out):
    assert "trials of speed only" in command(mlp, "--random", "--precision", "int8", "-o", out)
    assert "Gate: not run" in command(mlp, "--validation", data, "--no-gate", "-o", out)


def test_gate_settings(command, mlp, data, out):
    arguments = [mlp, "--validation", data, "--precision", "int8", "-o", out]
    assert "embedding.error" in command(*arguments, "--gate", "outputs.embedding=values")
    with pytest.raises(ServeTuneError, match="gate refuses"):
        command(*arguments, "--gate", "min_cosine=0.9999999")


def test_a_refusal_exits_with_1_and_leaves_the_earlier_output(mlp, data, out):
    out.write_text("earlier")
    servetune_build = [
        sys.executable,
        "-c",
        "from servetune.control.cli import main; main()",
        "build",
    ]
    strict = ["--precision", "int8", "--gate", "min_cosine=0.9999999"]
    done = subprocess.run(
        [*servetune_build, mlp, "--calibration", data, *strict, "-o", out],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, out.read_text()) == (1, "earlier")
    assert "The gate refuses" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-batches", "3"], "the limit is 3"),
        (["--max-batch-bytes", "1KiB"], "the limit is 1,024"),
        (["--max-tensor-elements", "9"], "the limit is 9"),
        (["--max-graph-bytes", "1kb"], "is 1,000"),
        (["--workspace", "lots"], "Give a size"),
        (["--optimization-level", "6"], "from 0 to 5"),
        (["--random"], "Keep one"),
        (["--shapes", "x:1x64"], "Leave it out"),
        (["--gate", "min_cosin=1"], "Did you mean min_cosine"),
        (["--gate", "strict"], "KEY=VALUE"),
    ],
)
def test_bad_options(command, mlp, data, out, arguments, message):
    with pytest.raises(ServeTuneError, match=message):
        command(mlp, "--calibration", data, "-o", out, *arguments)


@pytest.mark.usefixtures("trt")
def test_profiles_from_a_file_and_inline(command, mlp, tmp_path):
    file = tmp_path / "profiles.json"
    file.write_text(json.dumps([Profile().add("x", *[(1, 64)] * 3).to_dict()]))
    inline = "x:2x64:8x64:32x64"
    said = command(mlp, "--profile", file, "--profile", inline, "-o", tmp_path / "model.plan")
    assert f"Profile 1: x:1x64:1x64:1x64\nProfile 2: {inline}" in said


@pytest.mark.parametrize(
    "text", ["input:0:1x64:8x64:32x64", " input:0 = 1X64 : 8x64 : 32 x 64,", ROWS.to_json()]
)
def test_ways_to_write_a_profile(text):
    assert parse_profiles(text) == [ROWS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x:1x64:8x64", "NAME:MIN:OPT:MAX"),
        ("x:9:8:32", "min <= opt <= max"),
        ("x:1:1:1,x:2:2:2", "twice"),
        ("missing.json", "cannot be read"),
        ("[]", "holds no profile"),
        ('{"x": ', "not JSON"),
    ],
)
def test_bad_profiles(text, message):
    with pytest.raises(ServeTuneError, match=message):
        parse_profiles(text)


def test_importing_the_package_and_the_command_loads_nothing_heavy(python):
    code = (
        "import sys, servetune.control.commands.build; from servetune import Profile;"
        "print({'torch', 'onnx', 'onnxruntime'} & sys.modules.keys())"
    )
    assert python(code) == "set()"


def test_every_public_name_is_there_and_documented():
    assert all(getattr(servetune, name).__doc__ for name in servetune.__all__)
    assert not hasattr(servetune, "missing")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_a_tensorrt_engine_passes_the_gate(command, attention, tmp_path, precision):
    text = toys.write_batches(tmp_path / "text", toys.text_feeds(repeats=10, size=8))
    plan = tmp_path / "model.plan"
    said = command(attention, "--calibration", text, "--precision", precision, "-o", plan)
    assert "Gate: pass" in said


@pytest.mark.gpu
def test_the_gate_refuses_a_wrong_tensorrt_engine(command, mlp, data, tmp_path):
    plan, cache = tmp_path / "model.plan", tmp_path / "wrong.cache"
    write_calibration_cache(cache, {"x": 100.0, "hidden": 100.0})
    wrong = ["--precision", "int8", "--calibration-cache", cache]
    with pytest.raises(ServeTuneError, match="gate refuses"):
        command(mlp, *wrong, "--validation", data, "-o", plan)
    assert not plan.exists()
