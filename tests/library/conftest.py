import os
import subprocess
import sys

import pytest
import torch
import typer
from typer.testing import CliRunner

from library import toys
from servetune import ServeTuneError
from servetune.backends.tensorrt.library import is_rtx, load_library
from servetune.control.commands.build import build


@pytest.fixture
def mlp(tmp_path):
    return toys.mlp(tmp_path / "mlp.onnx")


@pytest.fixture
def attention(tmp_path):
    return toys.attention(tmp_path / "attention.onnx")


@pytest.fixture
def modelopt():
    pytest.importorskip("modelopt.onnx")


@pytest.fixture
def trt(modelopt):
    """A TensorRT that can build on this machine."""
    try:
        library = load_library()
    except ServeTuneError as error:
        pytest.skip(str(error))
    if not is_rtx() and not torch.cuda.is_available():
        pytest.skip("tensorrt needs a GPU to build")
    return library


@pytest.fixture
def quantizing_trt(trt):
    release = tuple(map(int, trt.__version__.split(".")[:2]))
    if release < (1, 7) and not torch.cuda.is_available():
        pytest.skip("INT8 and FP8 engines need a GPU or tensorrt-rtx 1.7")
    return trt


@pytest.fixture
def command(monkeypatch):
    """Runs `servetune build` in this process. A ServeTuneError is raised, not printed."""
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Leave pytest's handlers alone.
    app = typer.Typer()
    app.command()(build)

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


@pytest.fixture
def python():
    """Runs code in a new interpreter, and gives what it printed."""

    def run(code, **variables):
        path = os.pathsep.join(filter(None, sys.path))
        env = {**os.environ, "PYTHONPATH": path, **variables}
        env = {name: value for name, value in env.items() if value is not None}
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
