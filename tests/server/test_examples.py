"""Each file of examples/, as it is, in its real server."""

import contextlib
import json
import os
import random
import secrets
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.fleet.services import ray_cluster
from control.seeded import VOCABULARY, save_classifier
from servetune.hosts.torchserve.client import HOST, Client
from servetune.hosts.torchserve.processes import Family
from servetune.hosts.torchserve.server import free_ports
from support.clients import Clients

EXAMPLES = Path(__file__).parents[2] / "examples"
SETTINGS = {"precisions": "fp32", "backends": "onnxruntime", "min_speedup": 0, "min_samples": 150}
GUNICORN = "--preload --workers 4 --worker-class uvicorn.workers.UvicornWorker --timeout 300"
# What follows `python -m`, and the number of processes that hold the model.
SERVERS = {
    "uvicorn": ("uvicorn fastapi_app:app --port {port}", 1),
    "gunicorn": (f"gunicorn fastapi_app:app {GUNICORN} --bind {HOST}:{{port}}", 4),
    "litserve": ("runpy litserve_app", 1),
    "ray": ("runpy ray_serve_app", 1),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its folder, and its own answers to some texts."""
    folder = save_classifier(tmp_path_factory.mktemp("model"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    original = AutoModelForSequenceClassification.from_pretrained(folder)
    draw, answers = random.Random(0), {}
    for _ in range(600):
        text = " ".join(draw.choices(VOCABULARY, k=draw.randint(2, 20)))
        with torch.no_grad():
            scores = original(**tokenizer(text, return_tensors="pt")).logits.softmax(-1)
        answers[text] = dict(zip(original.config.id2label.values(), scores[0].tolist()))
    return folder, list(answers.items())


def wait(condition, family, log):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, (family.members(), log.read_text())
        time.sleep(0.2)


@pytest.mark.parametrize("server", SERVERS)
def test_eight_clients_go_through_a_build_and_a_swap(server, model, tmp_path, monkeypatch):
    (command, workers), (folder, answers), (port,) = SERVERS[server], model, free_ports(1)
    home, log = tmp_path / "home", tmp_path / "log"
    env = {"MODEL": folder, "SETTINGS": json.dumps(SETTINGS), "PORT": port, "SERVETUNE_HOME": home}
    # gunicorn and Ray keep files of their own there.
    for name, value in (env | {"HOME": tmp_path, "XDG_RUNTIME_DIR": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES), prepend=os.pathsep)

    def post(text):  # on a new connection, so that any worker may get it
        return Client(port).request("POST", "/predict", {"text": text})

    def ask(draw):
        text, expected = draw.choice(answers)
        reply = post(text)
        assert reply.status == 200, reply.text
        assert reply.json() == pytest.approx(expected, abs=1e-4)

    def all_tuned(status):
        calls = [worker["engine_calls"] for worker in status["workers"]]
        return len(calls) == workers and min(calls) > 0 and sum(calls) > 100

    with contextlib.ExitStack() as stack:
        if server == "ray":
            monkeypatch.setenv("RAY_AUTH_MODE", "token")
            monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
            address = stack.enter_context(ray_cluster(tmp_path, for_driver=True))
            monkeypatch.setenv("RAY_ADDRESS", address)
            monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps to loopback
        module, *arguments = command.format(port=port).split()
        family = Family(module, arguments, cwd=tmp_path, env=os.environ, log=log)
        stack.callback(family.end, 0)
        wait(lambda: family.leader.poll() is not None or post("").status == 200, family, log)
        assert family.leader.poll() is None, log.read_text()

        with Clients(ask, "sentiment", home) as load:
            status = load.until(lambda status: all_tuned(status) and not status["builder"])
        assert [build["outcome"] for build in status["builds"]] == ["published"]
        assert not any(worker["faults"] for worker in status["workers"])

        if server in ("uvicorn", "gunicorn"):  # LitServe's own workers outlive a SIGTERM.
            family.leader.terminate()
            wait(lambda: not family.members(), family, log)
