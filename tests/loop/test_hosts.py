"""The host interface: a second host, and requests whose calls come from several threads."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from servetune.hosting import Host, Loader
from servetune.hosts.torchserve import user_handler
from servetune.hosts.torchserve.handler import HEADER, TunedHandler
from servetune.policy import Job
from servetune.serving.tuner import Tuner
from servetune.settings import Settings
from support.rig import QUICK

PLAIN_HOST = """
import sys
from types import SimpleNamespace
from support import zoo

def load(job, folder):
    assert "ts" not in sys.modules and folder.samefile(".")
    return [SimpleNamespace(model=zoo.make(job.loader.data["kind"], 0))]
"""


def plain_host(torchserve):
    """It has no handler and no config, and many requests at once."""
    folder = torchserve.folder
    (folder / "rig_handler.py").unlink()
    (folder / "plain_host.py").write_text(PLAIN_HOST)
    loader = Loader(function="plain_host:load", data={"kind": "Classifier"})
    return Host("m", "1.0", folder, torchserve.roots, lambda: Settings(**QUICK), loader)


def test_a_second_host_is_tuned_by_a_real_builder(rig):
    worker = rig("Classifier", host=plain_host, process=True)
    worker.send()
    status = worker.until(lambda status: status["state"] in ("tuned", "untuned"))
    assert status["state"] == "tuned", status["why"]
    assert worker.check() == status["engine"]["id"]


def test_the_worker_and_the_builder_import_no_host():
    code = (
        "import sys, servetune.serving.tuner, servetune.tuning.builder, servetune.tuning.dispatch;"
        "print([name for name in sys.modules if name == 'ts' or 'servetune.hosts' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_requests_in_two_threads_do_not_mix(tuned):
    worker = tuned(host=lambda host: host._replace(serial=False))
    board, engine, both_inside = worker.tuner.board, worker.check(), threading.Barrier(2)
    (args, kwargs), (state,) = worker.make_call(), worker.tuner.states

    def request(calls, bypass):
        told = []
        with torch.inference_mode(), board.request(told.append, bypass):
            both_inside.wait(60)
            for _ in range(calls):
                worker.model(*args, **kwargs)
            both_inside.wait(60)
            return told, [lap.speedup for lap in board.own.get().laps or ()]

    def expected(calls):
        return [engine] * calls, [state.live.loaded.route.speedup] * calls

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(request, (2, 3), (False, False))) == [expected(2), expected(3)]
        assert list(pool.map(request, (2, 3), (False, True))) == [expected(2), expected(0)]
        assert pool.submit(board.own.get, None).result() is None


@pytest.mark.parametrize("explain", [False, True])
def test_a_handlers_own_thread_gets_the_header_and_the_bypass(tuned, monkeypatch, explain):
    worker, headers = tuned(), {}
    engine, (args, kwargs) = worker.check(), worker.make_call()

    def handle(data, context):
        with ThreadPoolExecutor(1) as pool:
            return [pool.submit(torch.no_grad()(worker.model), *args, **kwargs).result()]

    monkeypatch.setattr(worker.tuner, "start", lambda: None)
    loaded = SimpleNamespace(handle=handle), worker.tuner
    monkeypatch.setattr(TunedHandler, "_load", lambda *_: loaded)
    handler = TunedHandler(None)
    request = SimpleNamespace(
        get_request_property={"explain": str(explain)}.get,
        add_response_property=headers.__setitem__,
    )
    handler.handle([{}], SimpleNamespace(request_processor=[request]))
    assert headers == {HEADER: "original" if explain else engine}
    assert worker.check() == engine


@pytest.mark.parametrize(
    ("changes", "gpu_id"),
    [
        ({}, 3),
        ({"archive": True, "device": "cuda:0"}, 0),
        ({"archive": True, "device": "cpu"}, None),
    ],
)
@pytest.mark.parametrize("released", [False, True])
def test_the_builders_handler_gets_the_workers_gpu_or_its_nodes(
    rig, monkeypatch, changes, gpu_id, released
):
    worker, seen = rig("Classifier", min_samples=8), {}
    worker.send(20)
    fields, data = worker.jobs[-1].model_dump(mode="json"), {"gpu_id": 3, "batch_size": 8}
    loader = fields.pop("loader")
    job = Job.model_validate(fields | (data if released else {"loader": loader | {"data": data}}))
    job = Job.model_validate_json(job.model_dump_json()).but(**changes)

    def start_handler(name, context):
        seen.update(context.system_properties)
        return SimpleNamespace(roots=[])

    monkeypatch.setattr(user_handler, "start_handler", start_handler)
    assert job.loader.function == loader["function"]
    user_handler.load(job, worker.tuner.host.folder)
    assert (seen["gpu_id"], seen["batch_size"]) == (gpu_id, 8)


def test_a_fault_in_a_hosts_settings_is_a_refusal(tmp_path):
    def settings():
        raise KeyError("colour")

    tuner = Tuner(Host("m", "1", tmp_path, [], settings, Loader(function="")), tmp_path)
    tuner.keep()
    (beat,) = tuner.model.heartbeats()
    assert beat.problem == beat.refusal.what == "KeyError: 'colour'" and beat.refusal.remedy
