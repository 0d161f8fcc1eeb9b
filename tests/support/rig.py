"""A worker with no server around it, whose background loops a test steps by hand."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from servetune.control.status import model_status
from servetune.hosts.torchserve.user_handler import host_of
from servetune.model.discovery import find_modules
from servetune.serving.tuner import Tuner
from servetune.tuning.builder import run_tasks
from servetune.tuning.job.journal import Journal
from servetune.tuning.pipeline import Pipeline
from servetune.tuning.trial import carry_out, run_trial
from servetune.versions import zip_equal
from support import zoo

HANDLER = """
from support import zoo

class Handler:
    def initialize(self, context):
        self.model = zoo.make({model!r}, {seed}).to({device!r})

    def handle(self, data, context):
        return data
"""
QUICK = {
    "min_samples": 200,
    "precisions": ["fp32"],
    "min_speedup": 0,
    "backends": ["onnxruntime", "tensorrt"],
    "shadow_share": 0,
    "close_calls": 0,
}


class Rig:
    """`model` is the tuned module and `plain` an untouched twin.

    A build runs the real builder's steps in this process, which saves importing torch again.
    With `process=True` it is a real builder process. `model` names a module of the zoo, or is a
    function that makes a handler. `files` is a folder to add to the model's. `config` is the
    rest of the model config, and `host` makes another host of TorchServe's.
    """

    def __init__(
        self,
        folder,
        model,
        *,
        home,
        seed=0,
        device="cpu",
        process=False,
        version="1.0",
        files=None,
        config=None,
        host=lambda host: host,
        **settings,
    ):
        self.home, self.device, self._kind, self._seed = home, device, model, seed
        (folder / "MAR-INF").mkdir(parents=True)
        (folder / "MAR-INF/MANIFEST.json").write_text(json.dumps({"model": {}}))
        self.handler_file = folder / "rig_handler.py"
        self.handler_file.write_text(HANDLER.format(model=model, seed=seed, device=device))
        if files:
            shutil.copytree(files, folder / files.name)
        self.holder = self.make_holder()
        if isinstance(model, str):
            self.model, self.plain = self.holder.model, self.make_holder().model
        self.draw = torch.Generator().manual_seed(int(folder.name[-1], 36))
        section = {"handler": "rig_handler.py"} | QUICK | settings
        context = SimpleNamespace(
            model_name="m",
            manifest={"model": {"modelVersion": version}},
            model_yaml_config={"servetune": section, **(config or {})},
            system_properties={"model_dir": folder},
        )
        self.tuner = Tuner(host(host_of(context, [self.holder])), home)
        self.answered_by = None
        self.tuner.board.shared.announce = lambda engine: setattr(self, "answered_by", engine)
        self.jobs = []
        if not process:
            self.tuner.launcher.start = lambda job, log: self.jobs.append(job)
        self.step()

    def make_holder(self):
        if callable(self._kind):
            return self._kind()
        return SimpleNamespace(model=zoo.make(self._kind, self._seed).to(self.device))

    @property
    def store(self):
        return self.tuner.target.store

    def status(self):
        return model_status(f"m/{self.tuner.host.version}", self.home)

    def make_call(self, **shape):
        call = getattr(zoo.kind(self._kind), "call", zoo.Text.call)(self.draw, **shape)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), call)

    def call(self, *args, **kwargs):
        self.answered_by = "original"
        with torch.inference_mode():
            return self.model(*args, **kwargs)

    def check(self, call=None, *, tolerance=1e-3, **shape):
        """Make one call, compare it with the twin's answer, and return who answered."""
        args, kwargs = call or self.make_call(**shape)
        with torch.inference_mode():
            twin_args, twin_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            expected = self.plain(*twin_args, **twin_kwargs)
        found = self.call(*args, **kwargs)
        assert type(found) is type(expected)
        for a, b in zip_equal(tree_leaves(found), tree_leaves(expected)):
            torch.testing.assert_close(a, b, atol=tolerance, rtol=tolerance, equal_nan=True)
        return self.answered_by

    def send(self, count=240, make=None, **shape):
        for index in range(count):
            args, kwargs = make() if make else self.make_call(**shape)
            self.call(*args, **kwargs)
            if index % 100 == 99:
                self.step()
        self.step()

    def step(self):
        self.tuner.keep()
        self.tuner.follow()
        self.tuner.keep()

    def build(self):
        """Carry out the build that is due, and adopt its result. Returns the status."""
        self.jobs.clear()
        self.step()
        assert self.jobs, self.status()["why"]
        journal = Journal(self.jobs[-1], self.store)
        work = self.tuner.model.work_folder(self.tuner.target.id)
        modules = find_modules([self.make_holder()], self.tuner.settings.modules)
        run_tasks(modules, self.tuner.model, journal, work)
        journal.close()
        shutil.rmtree(work)
        self.jobs.clear()
        self.step()
        return self.status()

    def tune(self, count=240, make=None, **shape):
        self.send(count, make, **shape)
        status = self.build()
        assert status["state"] == "tuned", status["why"]
        return status

    def until(self, condition, seconds=240):
        deadline = time.monotonic() + seconds
        while True:
            self.step()
            if condition(status := self.status()):
                return status
            assert time.monotonic() < deadline, status["why"]
            time.sleep(0.05)

    def order(self, operation, *arguments, others=(), **options):
        """An operator's command, which waits for the workers: they are stepped meanwhile."""
        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(operation, "m", *arguments, home=self.home, **options)
            while not done.done():
                for worker in (self, *others):
                    worker.step()
        return done.result()

    def close(self):
        self.tuner.launcher.stop()
        if self.tuner.target:
            self.tuner.adopter.drop(self.tuner.states)


def quick_trial(trial):
    """ONNX Runtime builds a tiny model in less time than a process takes to start."""
    (carry_out if trial.backend == "onnxruntime" else run_trial)(trial)


def only(monkeypatch, *labels):
    """Have builds try just these candidates, in this order."""
    usual = Pipeline._recipes

    def chosen(pipeline):
        return [pair for label in labels for pair in usual(pipeline) if pair[1].label == label]

    monkeypatch.setattr(Pipeline, "_recipes", chosen)


def timed(monkeypatch, **milliseconds):
    """Have races end with these times: the `original`'s, and each label's, with `_` for `-`."""

    class Rigged:
        def __init__(self, samples, routes, threads):
            self.labels = ["original", *(r.route.label.replace("-", "_") for r in routes)]

        def results(self):
            return np.array([[milliseconds[label]] * 2 for label in self.labels], float)

        def division(self):
            return None

    monkeypatch.setattr("servetune.tuning.judging.selection.Race", Rigged)
    return milliseconds


def candidates(status):
    return {c["label"]: c for c in status["builds"][-1]["candidates"]}
