"""The repository's config.properties, the documented way to archive, and the endpoint, together."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from ts.model_server import load_properties
from typer.testing import CliRunner

from servetune.control.cli import app
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.client import Client
from servetune.hosts.torchserve.java import build_jar
from servetune.hosts.torchserve.server import TorchServe

pytestmark = pytest.mark.server

ROOT = Path(__file__).parents[2]
MODEL = """
import torch

class Small(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
"""
CONFIG = """
servetune:
  handler: raw_tensors.py
  min_samples: 400
  precisions: fp32
  min_speedup: 0
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endpoint")
    (folder / "small.py").write_text(MODEL)
    (folder / "model-config.yaml").write_text(CONFIG)
    torch.manual_seed(0)
    torch.save(torch.nn.Linear(8, 4).state_dict(), folder / "small.pth")
    (folder / "model_store").mkdir()
    options = "--model-name small --version 1.0 --model-file small.py --serialized-file small.pth"
    options += " --config-file model-config.yaml --export-path model_store"
    archiver = [sys.executable, "-m", "model_archiver.model_packaging", *options.split()]
    archiver += ["--handler", ROOT / "handlers/servetune_handler.py"]
    archiver += ["--extra-files", ROOT / "handlers/raw_tensors.py"]
    subprocess.run(archiver, cwd=folder, env={**os.environ, "TMPDIR": str(folder)}, check=True)
    assert CliRunner().invoke(app, ["endpoint", str(folder / "plugins")]).exit_code == 0

    shipped = load_properties(str(ROOT / "config.properties"))
    assert all("127.0.0.1" in shipped.pop(key) for key in list(shipped) if "_address" in key)
    env = {"SERVETUNE_HOME": str(folder / "store"), "OMP_NUM_THREADS": "1"}
    models = {"small": "small.mar"}
    with TorchServe(
        folder / "model_store", models, workdir=folder, env=env, properties=shipped
    ) as running:
        yield running


def status_when(server, reached):
    deadline = time.monotonic() + 300
    while not reached(status := server.manage("GET", "/servetune/small").json()):
        assert time.monotonic() < deadline, status
        assert server.predict("small", torch.randn(4, 8).tolist()).status == 200
        time.sleep(1)
    return status


def serving(server):
    return server.predict("small", [[0.5] * 8]).headers["X-ServeTune-Engine"]


def order(server, action):
    reply = server.manage("POST", f"/servetune/small/{action}")
    assert reply.json()["code"] == reply.status
    return reply.status


def test_an_operator_overrules_the_tuner_through_the_management_port(server):
    status_when(server, lambda status: status.get("hardware"))
    assert [order(server, action) for action in ("reload", "rollback", "pin")] == [409] * 3

    for _ in range(150):
        assert server.predict("small", torch.randn(4, 8).tolist()).status == 200
    status = status_when(server, lambda status: status["engine"] and not status["builder"])
    engine = status["engine"]["id"]
    for action, then in [
        ("reload", engine),
        ("pin?engine=original", "original"),
        ("1.0/unpin", engine),
        ("rollback", "original"),
        (f"pin?engine={engine}", engine),
    ]:
        assert (order(server, action), serving(server)) == (200, then)
    assert order(server, "rebuild") == 200
    assert [each["model"] for each in server.manage("GET", "/servetune").json()["models"]] == [
        "small"
    ]


@pytest.mark.parametrize(
    ("method", "path", "code", "words"),
    [
        ("GET", "smal", 404, "Did you mean small"),
        ("GET", "small/9.9", 404, "no version"),
        ("POST", "other/reload", 404, "no model"),
        ("GET", "%24(id)%3B%20%22%C3%A9", 404, '$(id); "é'),
        ("POST", "small/purge", 404, "rebuild, reload"),
        ("GET", "small/rollback", 405, "POST"),
        ("DELETE", "small", 405, "DELETE"),
        ("POST", "small/pin?engin=original", 400, "?engine=ID"),
        ("POST", "small/pin?engine=", 400, "?engine=ID"),
        ("POST", "small/rollback?signature=", 400, "?signature=ID"),
        ("POST", "small/rollback?engine=original", 400, "?signature=ID"),
    ],
)
def test_a_wrong_request_is_explained_in_json(server, method, path, code, words):
    status_when(server, lambda status: "state" in status)
    reply = server.manage(method, f"/servetune/{path}")
    assert (reply.status, reply.headers["content-type"]) == (code, "application/json")
    assert words in reply.json()["message"]


@pytest.mark.parametrize(
    ("port", "key", "code"),
    [
        ("management", None, 400),
        ("management", "inference", 400),
        ("inference", "inference", 404),
        ("metrics", None, 404),
    ],
)
def test_only_the_management_token_on_the_management_port_gets_through(server, port, key, code):
    client = Client(server.ports[port], server.keys.get(key))
    assert client.request("GET", "/servetune/small").status == code
    assert client.request("POST", "/servetune/small/pin?engine=original").status == code
    assert server.manage("GET", "/servetune/small").json().get("pin") != "original"


def test_a_stuck_or_broken_python_holds_up_nothing_else(tmp_path):
    python = tmp_path / "stuck python"
    python.write_text("#!/bin/sh\ntouch started.$$\nuntil [ -e go ]; do sleep 0.1; done\n")
    python.chmod(0o755)
    build_jar(tmp_path / "plugins", str(python))
    properties = {"plugins_path": "plugins", "number_of_netty_threads": "1"}
    with (
        ThreadPoolExecutor(8) as pool,
        TorchServe(tmp_path, workdir=tmp_path, properties=properties) as server,
    ):
        stuck = [pool.submit(server.manage, "GET", "/servetune/small") for _ in range(8)]
        while len(list(tmp_path.glob("started.*"))) < 8:
            assert not any(call.done() for call in stuck)
            time.sleep(0.05)
        assert server.manage("GET", "/models").status == 200
        assert server.manage("GET", "/servetune/small").status == 429
        (tmp_path / "go").touch()
        for call in stuck:
            assert call.result().status == 500
            assert "servetune endpoint DIR" in call.result().json()["message"]


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(ServeTuneError, match="no bin/javac"):
        build_jar(tmp_path / "plugins")
