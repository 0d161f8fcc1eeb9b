"""`servetune samples`, and the three command lines that must accept what it writes."""

import json
import subprocess
import sys

import onnx
import pytest
from typer.testing import CliRunner

from servetune.control.cli import app
from servetune.errors import ServeTuneError


@pytest.fixture
def written(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVETUNE_HOME", str(tuned().home))
    CliRunner().invoke(app, ["samples", "m", "-o", str(tmp_path / "out")], catch_exceptions=False)
    monkeypatch.chdir(tmp_path / "out")
    return tmp_path / "out"


def run(*command):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_servetune_build_takes_it(written):
    pytest.importorskip("tensorrt_rtx")
    options = "--calibration calibration --profile profiles.json --precision int8 -o model.plan"
    CliRunner().invoke(app, ["build", "model.onnx", *options.split()], catch_exceptions=False)
    assert (written / "model.plan").stat().st_size
    assert list(json.loads((written / "profiles.json").read_text())[0]) == ["ids", "mask"]


def test_modelopt_takes_it(written):
    pytest.importorskip("modelopt")
    shapes = (written / "modelopt-shapes.txt").read_text().strip()
    options = "--onnx_path model.onnx --calibration_data_path modelopt.npz --calibration_eps cpu"
    options += f" --calibration_shapes {shapes} --calibration_method max --output_path int8.onnx"
    run("-m", "modelopt.onnx.quantization", *options.split())
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("int8.onnx").graph.node}


def test_polygraphy_takes_it(written):
    pytest.importorskip("polygraphy")
    entry = "import sys; from polygraphy.tools._main import main; sys.exit(main())"
    options = "run model.onnx --onnxrt --data-loader-script data_loader.py --validate"
    said = run("-c", entry, *options.split())
    assert (
        f"Iteration: {len(list((written / 'calibration').iterdir())) - 1}" in said
        and "PASSED" in said
    )


def test_a_folder_that_holds_something_is_left_alone(written):
    before = sorted(written.rglob("*"))
    with pytest.raises(ServeTuneError, match="not empty"):
        CliRunner().invoke(app, ["samples", "m", "-o", str(written)], catch_exceptions=False)
    assert sorted(written.rglob("*")) == before
