import os
import sys

import pytest
import torch
from typer.testing import CliRunner

from servetune.control.cli import app
from servetune.control.doctor import checks, runtimes
from servetune.store.store import Store


def program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_a_sound_set_up_passes_and_no_store_is_made(tmp_path):
    result = CliRunner().invoke(app, ["doctor"], env={"SERVETUNE_HOME": str(tmp_path / "store")})
    assert result.exit_code == 0, result.output
    for subject in ("Java", "TorchServe", "PyTorch", "GPU", "ONNX Runtime", "Store"):
        assert f" {subject}: " in result.output
    assert not list(tmp_path.iterdir())


def test_faults_come_with_remedies_and_fail_the_command(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is missing')")
    (tmp_path / "onnxruntime.py").write_text("import os; os._exit(7)")
    env = {
        "JAVA_HOME": str(tmp_path),
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "SERVETUNE_HOME": str(tmp_path / "torch.py" / "store"),
    }
    result = CliRunner().invoke(app, ["doctor"], env=env)
    assert "Java, PyTorch, ONNX Runtime, Store" in str(result.exception)
    for words in ("or unset it", "libtorch is missing", "ended with 7", "a writable folder"):
        assert words in result.output


@pytest.mark.parametrize(
    ("says", "level"),
    [('openjdk version "21.0.1"', "ok"), ('java version "1.8.0_4"', "fault"), ("", "fault")],
)
def test_javas_release_is_checked_and_a_missing_javac_only_warns(
    tmp_path, monkeypatch, says, level
):
    program(tmp_path / "bin" / "java", f"echo '{says}' >&2")
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    assert [finding.level for finding in checks.check_java()] == [level, "warning"]


def test_a_gpu_that_torch_cannot_use_is_pointed_out(tmp_path, monkeypatch):
    program(tmp_path / "nvidia-smi", "echo 'GPU 0: A card (UUID: 1)'")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    gpu = list(runtimes.check_torch())[-1]
    assert (gpu.level, gpu.found.split(" is there")[0]) == ("warning", "GPU 0: A card")
    assert "CUDA" in gpu.remedy


def test_a_gpu_without_tensorrt_says_what_to_install(monkeypatch):
    from servetune.backends.tensorrt.library import load_library

    load_library.cache_clear()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    finding = list(runtimes.check_torch())[-1]
    assert (finding.subject, finding.level) == ("TensorRT", "fault")
    assert ".[tensorrt]" in finding.remedy


def test_a_newer_store_is_a_fault_and_an_open_one_a_warning(tmp_path):
    tmp_path.chmod(0o777)
    assert checks.check_store(Store(tmp_path)).level == "warning"
    (tmp_path / "format.json").write_text('{"format": 99}')
    finding = checks.check_store(Store(tmp_path))
    assert finding.level == "fault"
    assert "format 99" in finding.found
    assert "Upgrade" in finding.remedy
