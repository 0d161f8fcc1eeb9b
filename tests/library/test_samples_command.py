"""`servetune samples`, and the three command lines that must accept what it writes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from typer.testing import CliRunner

from servetune.control.cli import app
from servetune.errors import ServeTuneError

PAGE = (Path(__file__).parents[2] / "docs/library.md").read_text()


def test_the_documented_commands_take_what_it_writes(tuned, tmp_path, trt):
    (script,) = re.findall(r"```sh\n(servetune samples.*?)```", PAGE, re.DOTALL)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"SERVETUNE_HOME": str(tuned().home), "PATH": path}
    command = ["bash", "-ec", script.replace("sst2", "m")]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    out = tmp_path / "out"
    assert list(json.loads((out / "profiles.json").read_text())[0]) == ["ids", "mask"]
    assert (out / "model.plan").stat().st_size
    assert f"Streaming iteration {len(list((out / 'calibration').iterdir())) - 1}" in done.stdout
    quantized = onnx.load(out / "model.quant.onnx")
    assert "QuantizeLinear" in {node.op_type for node in quantized.graph.node}


def test_a_folder_that_holds_something_is_left_alone(tuned, tmp_path):
    env, before = {"SERVETUNE_HOME": str(tuned().home)}, sorted(tmp_path.iterdir())
    with pytest.raises(ServeTuneError, match="not empty"):
        CliRunner().invoke(
            app, ["samples", "m", "-o", str(tmp_path)], env=env, catch_exceptions=False
        )
    assert sorted(tmp_path.iterdir()) == before
