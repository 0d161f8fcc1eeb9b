import os
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from servetune import backends
from servetune.backends.finding import Finding
from servetune.backends.tensorrt import doctor as tensorrt
from servetune.control.cli import app
from servetune.control.doctor import checks, runtimes
from servetune.hosts.torchserve import rehearsal
from servetune.hosts.torchserve.archives import make_archive
from servetune.store.store import Store


def program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_a_sound_set_up_passes_and_no_store_is_made(tmp_path):
    result = CliRunner().invoke(app, ["doctor"], env={"SERVETUNE_HOME": str(tmp_path / "store")})
    assert result.exit_code == 0, result.output
    for subject in ("Java", "TorchServe", "PyTorch", "GPU", "ONNX Runtime", "Store"):
        assert f" {subject}: " in " ".join(result.output.split())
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
    gpu = list(runtimes.check())[-1]
    assert (gpu.level, gpu.found.split(" is there")[0]) == ("warning", "GPU 0: A card")
    assert "CUDA" in gpu.remedy


def test_a_gpu_without_tensorrt_says_what_to_install(monkeypatch):
    from servetune.backends.tensorrt.library import load_library

    load_library.cache_clear()
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    finding = list(tensorrt.check())[-1]
    assert (finding.subject, finding.level) == ("TensorRT", "warning")
    assert ".[tensorrt-cu12]" in finding.remedy


@pytest.mark.parametrize(
    ("gpu", "checked"),
    [
        (Finding("GPU", "ok", "A card"), ["ONNX Runtime", "TensorRT"]),
        (Finding("GPU", "warning", "A card is there, but unusable"), ["ONNX Runtime"]),
        (runtimes.NO_GPU, ["ONNX Runtime"]),
    ],
)
def test_a_backend_is_checked_if_it_has_checks_and_a_device(monkeypatch, gpu, checked):
    def in_child(module):
        yield gpu if module is runtimes else Finding(module.SUBJECT, "fault", "", module.REMEDY)

    # The folder `onnx` stands for a backend with no checks.
    devices = {"onnxruntime": "cpu", "onnx": "cpu", "tensorrt": "cuda"}
    monkeypatch.setattr(backends, "DEVICES", devices)
    monkeypatch.setattr(checks, "check_in_child", in_child)
    assert [finding.subject for finding in checks.check_runtimes()] == ["GPU", *checked]


def test_a_newer_store_is_a_fault_and_an_open_one_a_warning(tmp_path):
    tmp_path.chmod(0o777)
    assert checks.check_store(Store(tmp_path)).level == "warning"
    (tmp_path / "format.json").write_text('{"format": 99}')
    finding = checks.check_store(Store(tmp_path))
    assert finding.level == "fault"
    assert "format 99" in finding.found
    assert "Upgrade" in finding.remedy


def install(folder, name, version, *requires):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    (info / "METADATA").write_text("\n".join(lines))


@pytest.fixture
def gpu_warnings(tmp_path, monkeypatch):
    """The warnings on a GPU host, by subject, where only what is in `tmp_path` is installed."""
    monkeypatch.setattr(tensorrt, "check_library", lambda: Finding("TensorRT", "ok", ""))

    def run():
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            return {f.subject: f for f in tensorrt.check() if f.level == "warning"}

    return run


@pytest.mark.parametrize(("cuda", "warned"), [("12.8", True), ("13.0", False)])
def test_a_tensorrt_for_another_cuda_than_torchs_is_pointed_out(
    tmp_path, monkeypatch, gpu_warnings, cuda, warned
):
    for name in ("tensorrt", "tensorrt_cu13", "tensorrt_cu13_bindings", "tensorrt_cu13_libs"):
        install(tmp_path, name, "11.4")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    finding = gpu_warnings().get("TensorRT's CUDA")
    assert bool(finding) == warned
    if warned:
        assert "tensorrt tensorrt-cu13 tensorrt-cu13-bindings tensorrt-cu13-libs;" in finding.remedy
        assert ".[tensorrt-cu12]" in finding.remedy


@pytest.mark.parametrize(("onnx", "remedies"), [("1.24.0", ["onnx~=1.21.0"]), ("1.21.1", [])])
def test_an_onnx_that_modelopt_does_not_support_is_pointed_out(
    tmp_path, gpu_warnings, onnx, remedies
):
    bounds = ['onnx~=1.21.0; extra == "onnx"', 'onnx<1; sys_platform == "other"']
    install(tmp_path, "nvidia_modelopt", "0.49.0", *bounds)
    install(tmp_path, "onnx", onnx)
    found = [f.remedy for subject, f in gpu_warnings().items() if subject == "ModelOpt"]
    assert found == [f"Run: pip install '{remedy}'" for remedy in remedies]


def test_the_command_starts_without_torchserve_and_says_that_it_is_missing():
    code = (
        "import sys; sys.modules['ts'] = None; import servetune.control.cli;"
        "from servetune.control.doctor.checks import check_torchserve; print(*check_torchserve())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.startswith("TorchServe fault not installed"), done.stderr


def test_a_missing_modelopt_is_pointed_out_with_what_it_would_give(gpu_warnings, monkeypatch):
    assert "BF16, INT8 and FP8" in gpu_warnings()["ModelOpt"].found
    monkeypatch.setattr(torch, "__version__", "2.6.0")
    assert "needs Python 3.11 and torch 2.10" in gpu_warnings()["ModelOpt"].remedy


@pytest.mark.parametrize(
    ("release", "level"), [("2.3.1", "fault"), ("2.4.0+cpu", "warning"), ("2.11.0", "ok")]
)
def test_an_old_torch_is_a_warning_until_it_is_too_old(monkeypatch, release, level):
    monkeypatch.setattr(torch, "__version__", release)
    assert next(runtimes.check()).level == level


@pytest.mark.parametrize(
    ("code", "level", "words"),
    [
        ("import torch\nmodel = torch.nn.Linear(2, 2).eval()", "ok", "model, on cpu"),
        (
            "import torch\nmodel = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())",
            "warning",
            "eval()",
        ),
        ("import no_such_package", "fault", "pip install no_such_package"),
        ("weights = {}\nweights['first']", "fault", "own.py:2"),
    ],
)
def test_an_archives_handler_is_loaded(tmp_path, code, level, words):
    (tmp_path / "own.py").write_text(f"{code}\ndef handle(data, context):\n    return data\n")
    make_archive(tmp_path / "m.mar", "m", tmp_path / "own.py", [])
    *_, last = checks.check_in_child(rehearsal, str(tmp_path / "m.mar"))
    assert last.level == level and words in f"{last.found} {last.remedy}"


def test_a_stock_handler_that_cannot_be_imported_is_pointed_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "ts.torch_handler.image_classifier", None)
    (finding,) = rehearsal.check()
    assert finding.level == "warning" and "image_classifier cannot be imported" in finding.found
