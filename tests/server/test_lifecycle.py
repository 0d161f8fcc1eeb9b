"""TorchServe's own calls on a wrapped archive, in one real server. The tests run in order."""

import json
import time
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.matrix.handlers import network
from servetune.control import operations
from servetune.control.bake import bake
from servetune.control.status import model_status
from servetune.errors import Conflict
from servetune.hosts.torchserve.archives import make_archive, wrap_archive
from servetune.hosts.torchserve.server import TorchServe

pytestmark = pytest.mark.server
HEADER = "X-ServeTune-Engine"
# The builder runs `initialize` too, and there it waits for as long as the file `hold` exists.
HANDLER = """
import os, sys, time, torch
from ts.torch_handler import base_handler

class Handler(base_handler.BaseHandler):
    def initialize(self, context):
        super().initialize(context)
        while "builder" in sys.argv[0] and os.path.exists(os.environ["HOLD"]):
            time.sleep(0.1)

    def preprocess(self, requests):
        return torch.tensor([request["body"] for request in requests])

    def explain_handle(self, data, raw):
        return self.model(data).tolist()
"""
TIMEOUTS = {"responseTimeout": 5, "startupTimeout": 25}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lifecycle")
    (folder / "handler.py").write_text(HANDLER)
    for seed, version in enumerate(("1", "2")):
        torch.manual_seed(seed)
        torch.save(network.Network().state_dict(), folder / "weights.pt")
        files = {"serialized_file": folder / "weights.pt", "model_file": Path(network.__file__)}
        make_archive(
            folder / "plain.mar", "m", folder / "handler.py", [], TIMEOUTS, version, **files
        )
        settings = {"precisions": "fp32", "min_speedup": 0, "min_samples": 150}
        wrap_archive(folder / "plain.mar", folder / f"store/v{version}.mar", settings)
    env = {"SERVETUNE_HOME": str(folder / "home"), "HOLD": str(folder / "hold")}
    with TorchServe(folder / "store", {"m": "v1.mar"}, workdir=folder, env=env) as running:
        running.home, running.hold = folder / "home", folder / "hold"
        yield running


def ask(server, model="m"):
    reply = server.predict(model, torch.randn(16).tolist())
    assert reply.status == 200, reply.text
    return reply.headers[HEADER]


def until(server, condition, model="m/1"):
    deadline = time.monotonic() + 300
    while True:
        ask(server, model)
        time.sleep(0.5)
        if found := condition(status := model_status(model, server.home)):
            return found
        assert time.monotonic() < deadline, status


def test_a_build_may_take_longer_than_torchserves_timeouts(server):
    server.hold.touch()
    assert {ask(server) for _ in range(200)} == {"original"}
    worker = until(server, lambda status: status["builder"] and status["workers"][0]["pid"])
    end = time.monotonic() + max(TIMEOUTS.values())
    until(server, lambda _: time.monotonic() > end)
    server.hold.unlink()
    engine = until(server, lambda status: not status["builder"] and status["engine"])
    until(server, lambda _: ask(server) == engine["id"])
    assert model_status("m", server.home)["workers"][0]["pid"] == worker


def test_explanations_bypass_the_engine(server):
    reply = server.post("/explanations/m", torch.randn(16).tolist())
    assert reply.status == 200 and reply.headers[HEADER] == "original" != ask(server)


def without_nulls(value):
    """As TorchServe passes JSON on."""
    return json.loads(
        json.dumps(value), object_hook=lambda part: {k: v for k, v in part.items() if v is not None}
    )


def test_describing_gives_the_status_and_nothing_private(server):
    def described(_):
        found = server.manage("GET", "/models/m?customized=true").json()[0]["customizedMetadata"]
        return found["state"] == "tuned" and not found.get("builder") and found

    found, stored = until(server, described), model_status("m", server.home)
    assert found["engine"] == stored["engine"] and found["builds"] == without_nulls(
        stored["builds"]
    )
    assert str(server.home) not in json.dumps(found) and "host" not in found["workers"][0]


def test_metrics_reach_prometheus(server):
    def tuned(_):
        lines = server.metrics().splitlines()
        return any(n.startswith("ServeTuneTuned{") and n.endswith(" 1.0") for n in lines)

    until(server, tuned)
    assert (
        'ServeTuneFallbacks{ModelName="m",ModelVersion="1",Reason="no_engine"' in server.metrics()
    )


def test_a_new_worker_takes_up_the_engine_with_no_build(server):
    engine = ask(server)
    assert server.manage("PUT", "/models/m?min_worker=2&synchronous=true").status == 200
    until(server, lambda status: [w["engine"] for w in status["workers"]] == [engine] * 2)
    assert server.manage("PUT", "/models/m?min_worker=1&synchronous=true").status == 200
    assert len(until(server, lambda status: len(status["workers"]) == 1 and status["builds"])) == 1


def test_a_baked_archive_starts_tuned_under_a_second_name(server):
    bake("m", server.model_store / "baked.mar", home=server.home)
    server.register("other", "baked.mar")
    until(server, lambda _: ask(server, "other") == ask(server), "other")
    assert model_status("other", server.home)["builds"] == []
    operations.rollback("other", server.home)
    assert ask(server, "other") == "original" != ask(server)
    assert server.manage("DELETE", "/models/other").status == 200


def test_a_second_version_is_unregistered_mid_build(server):
    server.hold.touch()
    server.register("m", "v2.mar")
    builder = psutil.Process(until(server, lambda status: status["builder"], "m/2")["pid"])
    with pytest.raises(Conflict, match="m/1 or m/2"):
        operations.reload("m", server.home)
    assert server.manage("PUT", "/models/m/2/set-default").status == 200
    assert ask(server) == "original" != ask(server, "m/1")

    assert server.manage("PUT", "/models/m/1/set-default").status == 200
    assert server.manage("DELETE", "/models/m/2").status == 200
    until(server, lambda _: builder not in server.processes())
    assert model_status("m/2", server.home)["builder"] is None


def test_the_server_is_stopped_mid_build(server):
    operations.rebuild("m", server.home)
    until(server, lambda status: status["builder"])
    assert server.stop() == [] and model_status("m/1", server.home)["builder"] is None
