"""A real, private TorchServe for `servetune try`, the tests and the benchmarks."""

from __future__ import annotations

import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlencode

import psutil
from typing_extensions import Self

from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.client import HOST, Client, Reply
from servetune.hosts.torchserve.java import find_java
from servetune.hosts.torchserve.processes import Family, exit_on_signals
from servetune.versions import zip_equal

_PORTS = ("inference", "management", "metrics", "grpc_inference", "grpc_management")
_PROPERTIES = {
    "default_workers_per_model": "1",
    "enable_model_api": "true",
    "disable_token_authorization": "false",
    "token_expiration_min": str(7 * 24 * 60),
    "metrics_mode": "prometheus",
    "model_metrics_auto_detect": "true",
    # On a GPU host the collector of system metrics needs the package nvgpu.
    "disable_system_metrics": "true",
}
# Workers listen on Unix sockets in the temporary folder, and their paths hold about 100 bytes.
_LONGEST_TEMP = 60


class TorchServe:
    """Serves `models`, a map from name to archive in `model_store`, on free loopback ports.

    Entering returns once every model answers; leaving ends every process. `env` is added to the
    server's environment and `properties` to its config.properties. Both logs and keys are kept in
    `workdir`. A stopped server can be started again, and then has new `ports` and `keys`.
    """

    def __init__(
        self,
        model_store: Path,
        models: Mapping[str, str] = {},
        *,
        workdir: Path,
        env: Mapping[str, str] = {},
        properties: Mapping[str, str] = {},
    ) -> None:
        self.model_store = model_store.absolute()
        self.workdir = workdir.absolute()
        self.ports: dict[str, int] = {}
        self.keys: dict[str, str] = {}
        self._models = dict(models)
        self._env = dict(env)
        self._properties = _PROPERTIES | dict(properties)
        self._log = self.workdir / "torchserve.log"
        self._log_start = 0
        self._clients: dict[str, Client] = {}
        self._family: Family | None = None
        self._temp: str | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        exit_on_signals()
        try:
            # Another program can take a port between our choosing it and Java's binding it.
            for tries_left in (2, 1, 0):
                self._launch()
                if self._wait_listening():
                    break
                if not (tries_left and "Address already in use" in self._latest_log()):
                    raise self._failure("TorchServe did not start")
                self.stop()
            self.register_all(self._models)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self, grace: float = 10) -> list[int]:
        """Stop as `torchserve --stop` does. Returns the pids that had to be killed after that."""
        family, self._family = self._family, None
        try:
            return family.end(grace) if family else []
        finally:
            if self._temp:
                shutil.rmtree(self._temp, ignore_errors=True)
                self._temp = None

    def predict(self, model: str, body: object, headers: Mapping[str, str] | None = None) -> Reply:
        """`model` is NAME or NAME/VERSION. `body` is bytes, text, or a value to send as JSON."""
        return self.post(f"/predictions/{quote(model)}", body, headers)

    def post(self, path: str, body: object, headers: Mapping[str, str] | None = None) -> Reply:
        """Call the inference API with its token."""
        return self._clients["inference"].request("POST", path, body, headers)

    def manage(self, method: str, path: str) -> Reply:
        """Call the management API with its token."""
        return self._clients["management"].request(method, path)

    def metrics(self) -> str:
        """The metrics page, in Prometheus's text format."""
        return self._clients["metrics"].request("GET", "/metrics").text

    def register(self, model: str, archive: str) -> None:
        """Serve one more archive of the model store, and wait for its workers."""
        workers = self._properties["default_workers_per_model"]
        query = {"url": archive, "model_name": model, "initial_workers": workers}
        reply = self.manage("POST", f"/models?{urlencode(query)}&synchronous=true")
        if reply.status != 200:
            said = " ".join(reply.text.split())
            raise self._failure(f"TorchServe could not load {archive} as {model}: {said}")

    def wait_ready(self, model: str, timeout: float = 120) -> None:
        """Wait until `model` has all the workers that it should have, each of them ready."""
        deadline = time.monotonic() + timeout
        while True:
            reply = self.manage("GET", f"/models/{quote(model)}")
            if reply.status == 200:
                described = reply.json()[0]
                states = [worker["status"] for worker in described["workers"]]
                if set(states) == {"READY"} and len(states) >= described["minWorkers"]:
                    return
            if reply.status == 0 or time.monotonic() > deadline:
                raise self._failure(f"{model} has no full set of ready workers")
            time.sleep(0.1)

    def processes(self) -> list[psutil.Process]:
        """Every living process of this server: launcher, frontend, workers and their children."""
        return self._family.members() if self._family else []

    def log(self) -> str:
        """All that the frontend and the workers have printed, over every start."""
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def _launch(self) -> None:
        self.workdir.mkdir(parents=True, exist_ok=True)
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP
        self._temp = tempfile.mkdtemp(prefix="ts-", dir=None if short else "/tmp")
        env = self._environment(self._temp)
        find_java(env=env)

        self.ports = dict(zip_equal(_PORTS, free_ports(len(_PORTS))))
        properties: dict[str, str] = {}
        for name, port in self.ports.items():
            if name.startswith("grpc"):
                properties |= {f"{name}_address": HOST, f"{name}_port": str(port)}
            else:
                properties[f"{name}_address"] = f"http://{HOST}:{port}"
        properties |= self._properties
        config = self.workdir / "config.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))

        (self.workdir / "key_file.json").unlink(missing_ok=True)
        self._log_start = len(self.log())
        arguments = ["--start", "--foreground", "--no-config-snapshots"]
        arguments += ["--ts-config", str(config), "--model-store", str(self.model_store)]
        self._family = Family(
            "ts.model_server", arguments, cwd=self.workdir, env=env, log=self._log
        )

    def _environment(self, temp: str) -> dict[str, str]:
        logs = str(self.workdir / "logs")
        env = {name: value for name, value in os.environ.items() if not name.startswith("TS_")}
        env |= {"TMPDIR": temp, "TEMP": temp, "LOG_LOCATION": logs, "METRICS_LOCATION": logs}
        env |= self._env
        if env.get("PYTHONPATH"):  # The server and its workers run in other folders than ours.
            entries = env["PYTHONPATH"].split(os.pathsep)
            env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))
        return env

    def _wait_listening(self, timeout: float = 300) -> bool:
        deadline = time.monotonic() + timeout
        while self._family and self._family.leader.poll() is None and time.monotonic() < deadline:
            # The frontend binds its gRPC ports last.
            if "Model server started" in self._latest_log() and all(
                map(listening, self.ports.values())
            ):
                key_file = self.workdir / "key_file.json"
                keys = json.loads(key_file.read_text()) if key_file.exists() else {}
                self.keys = {name: entry["key"] for name, entry in keys.items()}
                self._clients = {
                    name: Client(self.ports[name], self.keys.get(name)) for name in _PORTS[:3]
                }
                return True
            time.sleep(0.05)
        return False

    def register_all(self, models: Mapping[str, str]) -> None:
        pool = ThreadPoolExecutor(max_workers=4)
        try:
            list(pool.map(self.register, models, models.values()))
        finally:  # On Ctrl-C the calls end with the server, so they are not waited for.
            pool.shutdown(wait=False, cancel_futures=True)

    def _latest_log(self) -> str:
        return self.log()[self._log_start :]

    def _failure(self, finding: str) -> ServeTuneError:
        """An error that quotes the first traceback of a worker, or else the end of the log."""
        lines = [line for line in self._latest_log().splitlines() if not line.startswith("\tat ")]
        said = [line.split(" MODEL_LOG - ", 1)[1] for line in lines if " MODEL_LOG - " in line]
        first = next((at for at, line in enumerate(said) if line.startswith("Traceback")), None)
        excerpt = lines[-25:] if first is None else said[first : first + 80]
        quoted = "\n".join(f"    {line[:300]}" for line in excerpt)
        return ServeTuneError(f"{finding}. From {self._log}:\n{quoted}")


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
