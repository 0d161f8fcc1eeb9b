"""`servetune.tune` in real programs, with real builders. Each program asserts for itself."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from servetune.control.status import model_status

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def run(tmp_path):
    def run(*arguments, **variables):
        path = os.pathsep.join([str(PROGRAMS), *filter(None, [os.environ.get("PYTHONPATH")])])
        env = os.environ | {"SERVETUNE_HOME": str(tmp_path / "home"), "PYTHONPATH": path}
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 900}
        done = subprocess.run([sys.executable, *arguments], env=env | variables, **options)
        logs = [log.read_text() for log in tmp_path.rglob("*.log")]
        assert done.returncode == 0, "\n".join([*logs, done.stderr])
        assert model_status("net", tmp_path / "home")["state"] == "stopped"
        return done.stdout

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_scripts_own_class_is_tuned_under_threads_and_given_back(run, tmp_path, device):
    pytest.importorskip("prometheus_client")
    run(PROGRAMS / "threads.py", device)
    assert len((tmp_path / "runs").read_text().split()) == 1
    stored = [file.read_bytes() for file in (tmp_path / "home").rglob("*") if file.is_file()]
    assert stored and not any(b"cloudpickle" in content for content in stored)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_forked_and_spawned_workers_pool_their_samples_and_build_once(run, backend):
    pytest.importorskip(backend)
    run(PROGRAMS / "processes.py", backend)


def test_load_gives_the_builder_a_module_that_cannot_be_pickled(run, tmp_path):
    run("-c", "import app; app.serve()", LOAD="1")
    assert len((tmp_path / "runs").read_text().split()) == 1


def test_a_forked_worker_stores_its_last_samples(run):
    program = """
import multiprocessing, torch, servetune
net = torch.nn.Linear(16, 3)
tuning = servetune.tune(net, name="net")
def work():
    for _ in range(8):
        net(torch.randn(1, 16))
(worker := multiprocessing.get_context("fork").Process(target=work)).start()
worker.join()
"""
    assert run("-c", program + "tuning.close(); print(tuning.status()['rows'])") == "8\n"


def test_a_model_of_transformers_keeps_its_hidden_states_and_may_get_eval_late(run):
    run(PROGRAMS / "encoder.py")


def test_an_exit_in_mid_build_leaves_no_process_and_the_app_was_imported_once(run, tmp_path):
    pids = run("-c", "import app; app.leave_in_mid_build()").split()
    assert len(pids) > 1 and len((tmp_path / "runs").read_text().split()) == 1
    for pid in map(int, pids):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
