"""Four real servers, one real bucket and a real Ray cluster."""

import contextlib
import itertools
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.fleet.services import BUCKET, S3Server, ray_cluster, why_not
from benchmarks.matrix.handlers import network
from servetune.control import operations
from servetune.control.status import model_status, one_version
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archives import make_archive, wrap_archive
from servetune.hosts.torchserve.server import TorchServe
from servetune.store.samples import decode_sample

pytestmark = [
    pytest.mark.server,
    pytest.mark.skipif(bool(why_not("ray")), reason=str(why_not("ray"))),
]
OUTAGE = 60


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(ServeTuneError, OSError):
            if found := condition():
                return found
        assert time.monotonic() < deadline, model_status("m", BUCKET)
        time.sleep(0.5)


class Clients:
    """The first value of a request tells which server got it."""

    def __init__(self):
        self.servers, self.answered_by, self.faults = [], {}, []
        self.stop, self._draw = threading.Event(), torch.Generator().manual_seed(0)
        torch.manual_seed(0)
        self._original = network.Network().eval()

    def send(self, number):
        x = torch.cat([torch.tensor([float(number)]), torch.randn(15, generator=self._draw)])
        reply = self.servers[number].predict("m", x.tolist())
        if reply.status != 200 or not torch.allclose(
            torch.tensor(reply.json()), self._original(x), atol=1e-3
        ):
            self.faults.append(reply.text)
        self.answered_by[number] = reply.headers["X-ServeTune-Engine"]

    def keep_sending(self):
        while not self.stop.wait(0.3):
            for number in range(len(self.servers)):
                self.send(number)

    def all_get(self, engine):
        return until(lambda: [*self.answered_by.values()] == [engine] * len(self.servers))


def test_a_fleet_builds_once_and_outlives_its_builder_and_its_bucket(tmp_path, monkeypatch):
    clients = Clients()
    with contextlib.ExitStack() as stack:
        s3 = stack.enter_context(S3Server(tmp_path))
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        ray = stack.enter_context(ray_cluster(tmp_path))
        source = Path(network.__file__)
        make_archive(tmp_path / "plain.mar", "m", source.with_name("function.py"), [source])
        settings = {"store": BUCKET, "builder": ray, "precisions": "fp32", "min_speedup": 0}
        wrap_archive(tmp_path / "plain.mar", tmp_path / "store/m.mar", settings)

        def start_server():
            folder = tmp_path / f"server{len(clients.servers)}"
            env = {"SERVETUNE_HOME": str(folder / "home"), "SERVETUNE_CACHE": str(folder / "cache")}
            server = TorchServe(tmp_path / "store", {"m": "m.mar"}, workdir=folder, env=env)
            clients.servers.append(stack.enter_context(server))

        for _ in range(3):
            start_server()
        for _, number in itertools.product(range(105), range(3)):  # none alone has enough
            clients.send(number)
        sending = stack.enter_context(ThreadPoolExecutor(1)).submit(clients.keep_sending)
        stack.callback(clients.stop.set)

        def builder():
            found = model_status("m", BUCKET)["builder"]
            early = ("waiting for a Ray node", "starting")
            return found and found["stage"] not in early and found["pid"]

        ray_worker = psutil.Process(until(builder)).parent()
        assert ray_worker.cmdline()[0].startswith("ray::")
        ray_worker.kill()
        engine = until(lambda: model_status("m", BUCKET)["engine"])["id"]
        clients.all_get(engine)
        until(lambda: not model_status("m", BUCKET)["builder"])

        served = one_version("m", BUCKET)
        (target,), (signature,) = served.targets.values(), served.model.signatures()
        traffic, ledger = served.model.traffic(signature), target.ledger()
        # Ray's failures to take a job on are in the ledger too; no builder ran for those.
        builds = [build for build in ledger.builds if ray not in build.reason]
        reasons = [build.reason for build in ledger.builds]
        assert [build.outcome for build in builds] == ["failed", "published"], reasons
        assert "killed" in builds[0].reason
        early = traffic.samples([e for e in traffic.entries() if e.time < builds[0].started])
        assert {int(decode_sample(data).inputs[0][0, 0]) for _, data in early} == {0, 1, 2}

        start_server()
        clients.all_get(engine)
        until(lambda: len({w["replica"] for w in model_status("m", BUCKET)["workers"]}) == 4)

        s3.stop()
        for _ in range(OUTAGE):
            time.sleep(1)
            assert set(clients.answered_by.values()) == {engine}
        s3.start()
        back = time.time()
        until(lambda: any(entry.time > back for entry in traffic.entries()))
        assert target.ledger().runs == ledger.runs

        operations.rollback("m", BUCKET)
        clients.all_get("original")
        clients.stop.set()
        sending.result()
    assert clients.faults == []
