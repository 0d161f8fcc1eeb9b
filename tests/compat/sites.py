"""A real TorchServe that runs one release on one store."""

import json
import os
import time

import torch

from compat.handler import network
from compat.releases import HERE
from servetune.hosts.torchserve.server import TorchServe

NETWORK = network()
TRAFFIC = torch.rand(40, 16, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1


class Site:
    """`folder` gets the store, the logs and the builders' jobs. Answers are always checked."""

    def __init__(self, release, folder, archives, **properties):
        self.release, self.folder, self.home = release, folder, folder / "home"
        env = {
            "PYTHONPATH": os.pathsep.join([str(release.plugin), str(HERE / "spy")]),
            "SERVETUNE_HOME": str(self.home),
            "COMPAT_FOLDER": str(folder),
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.server = TorchServe(archives, workdir=folder, env=env, properties=properties)

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *_):
        self.server.stop()

    def send(self, model, calls=None):
        """Gives the engines that answered."""
        engines = set()
        for rows in TRAFFIC[:calls]:
            reply = self.server.predict(model, {"rows": rows.tolist()})
            assert reply.status == 200, reply.text
            torch.testing.assert_close(torch.tensor(reply.json()), NETWORK(rows).detach())
            engines.add(reply.headers["X-ServeTune-Engine"])
        return engines

    def status(self, model):
        return self.release.status(self.home, model)

    def hold(self, model):
        """While this file exists, the model's builder stays in the handler's `initialize`."""
        return self.folder / f"{model}.hold"

    def job(self, model):
        """What the model's latest builder was told."""
        path = self.folder / f"{model}.job"
        self.until(model, "a builder", path.exists)
        return json.loads(path.read_text())

    def until(self, model, what, condition, pause=0.1):
        deadline = time.monotonic() + 300
        while not (found := condition()):
            assert time.monotonic() < deadline, f"No sign of {what}: {self.status(model)}"
            time.sleep(pause)
        return found

    def until_served_by(self, model, engine):
        self.until(model, engine, lambda: self.send(model, 1) == {engine})

    def until_status(self, model, what, condition):
        """Gives the first status that meets the condition. Each look costs a process."""
        workers = self.home / "models" / model / "workers"
        self.until(model, "a worker", lambda: any(workers.rglob("*.json")))
        return self.until(
            model, what, lambda: condition(status := self.status(model)) and status, pause=1.5
        )
