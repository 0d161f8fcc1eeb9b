import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archives import make_archive, wrap_archive
from servetune.hosts.torchserve.client import Client
from servetune.hosts.torchserve.server import TorchServe

pytestmark = pytest.mark.server

ECHO = """
import os, subprocess, sys

def handle(requests, context):
    if requests is None:
        if context.model_name == "broken":
            raise ValueError("the weights are missing")
        return None
    body = requests[0]["body"]
    if body == "orphan":
        code = "import time; time.sleep(300)"
        return [subprocess.Popen([sys.executable, "-c", code], start_new_session=True).pid]
    context.set_response_header(0, "X-Seen", context.get_request_header(0, "x-sent") or "")
    return [{"body": repr(body), "python": sys.executable, "extra": os.environ.get("EXTRA")}]
"""
OWNER = """
import sys, time
from pathlib import Path
from servetune.hosts.torchserve.server import TorchServe

with TorchServe(Path(sys.argv[1]), workdir=Path(sys.argv[1])) as server:
    print(*(process.pid for process in server.processes()), flush=True)
    time.sleep(300)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server") / ("a long name, with spaces " * 4).strip()
    folder.mkdir()
    (folder / "echo.py").write_text(ECHO)
    make_archive(folder / "store" / "echo.mar", "echo", folder / "echo.py", [])
    models = {"echo": "echo.mar"}
    env = {"EXTRA": "1", "SERVETUNE_HOME": str(folder / "home")}
    properties = {"plugins_path": "missing"}  # As with config.properties in a fresh checkout.
    with TorchServe(
        folder / "store", models, workdir=folder, env=env, properties=properties
    ) as running:
        yield running


def living(processes):
    _, alive = psutil.wait_procs(processes, timeout=1)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_bodies_headers_and_environment_arrive(server):
    server.wait_ready("echo")
    reply = server.predict("echo/1.0", "é", {"X-Sent": "yes"})
    assert reply.json() == {"body": "'é'", "python": sys.executable, "extra": "1"}
    assert reply.headers["x-seen"] == reply.headers["X-Seen"] == "yes"
    assert server.predict("echo", [1]).json()["body"] == "[1]"
    assert server.predict("echo", b"\xff").json()["body"] == "bytearray(b'\\xff')"
    assert 'model_name="echo"' in server.metrics()


def test_threads_get_their_own_answers_also_after_an_error(server):
    def ask(number):
        assert server.predict("unknown", "").status == 404
        return server.predict("echo", [number]).json()["body"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(40))) == [f"[{number}]" for number in range(40)]


def test_it_listens_on_loopback_only_and_wants_tokens(server):
    addresses = {
        (connection.laddr.ip.removeprefix("::ffff:"), connection.laddr.port)
        for process in server.processes()
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }
    assert addresses == {("127.0.0.1", port) for port in server.ports.values()}
    assert Client(server.ports["management"]).request("GET", "/models").status == 400
    assert server.manage("GET", "/models").status == 200


@pytest.mark.parametrize("form", ["wrapped.tar.gz", "wrapped"])
def test_torchserve_loads_the_other_forms_that_wrap_writes(server, form):
    wrap_archive(server.model_store / "echo.mar", server.model_store / form, {})
    server.register(form, form)
    reply = server.predict(form, "a")
    assert (reply.json()["body"], reply.headers["X-ServeTune-Engine"]) == ("'a'", "original")


def test_a_model_that_fails_to_load_is_explained_from_the_log(server):
    with pytest.raises(ServeTuneError, match=r"(?s)as broken.*the weights are missing"):
        server.register("broken", "echo.mar")


def test_stop_ends_an_orphan_in_another_session_and_start_works_again(server):
    orphan = server.predict("echo", "orphan").json()
    processes = server.processes()
    assert orphan in server.stop(grace=0.5)
    assert not living(processes)
    assert server.predict("echo", "").status == 0
    assert server.start().predict("echo", "a").status == 200


def test_a_failed_start_quotes_the_log(tmp_path):
    server = TorchServe(tmp_path, workdir=tmp_path, properties={"vmargs": "-Xnonsense"})
    with pytest.raises(ServeTuneError, match=r"(?s)did not start.*Unrecognized option"):
        server.start()


def test_a_wrong_java_home_is_named(tmp_path):
    with pytest.raises(ServeTuneError, match=r"JAVA_HOME is .* no bin/java"):
        TorchServe(tmp_path, workdir=tmp_path, env={"JAVA_HOME": str(tmp_path)}).start()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_no_process_outlives_its_owner(tmp_path, number):
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], stdout=subprocess.PIPE) as owner:
        processes = [psutil.Process(int(pid)) for pid in owner.stdout.readline().split()]
        owner.send_signal(number)
    assert len(processes) >= 2
    assert any(not living(processes) for _ in range(30))
