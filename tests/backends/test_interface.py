"""A backend that needs no ONNX, written against the interface alone."""

import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from servetune import backends
from servetune.backends.interface import Backend, Recipe
from servetune.errors import Untunable
from support.rig import candidates


class Program:
    input_names, output_names = ["x"], ["output"]

    def __init__(self, file):
        self._module = torch.export.load(file).module()

    def run(self, inputs):
        with torch.no_grad():
            return [output.numpy() for output in self._module(*map(torch.from_numpy, inputs))]


class Exported(Backend):
    name, engine_file, endings, needs = "exported", "model.pt2", (), "program"
    recipes = (Recipe("exported-fp32", "fp32"),)

    def release(self):
        return f"exported {torch.__version__}"

    def candidates(self, source, wanted):
        assert isinstance(source.module, torch.nn.Module) and source.program.is_file()
        return list(self.recipes)

    def build(self, order):
        shutil.copyfile(order.source, order.engine)

    def load(self, engine, device, threads):
        return Program(engine)


@pytest.fixture
def onnx_exports(monkeypatch):
    """Registers the backend, has it build in this process, and makes every ONNX export fail."""
    backend, tries = Exported(), []
    module = SimpleNamespace(BACKEND=backend)
    monkeypatch.setitem(sys.modules, "servetune.backends.exported.backend", module)
    monkeypatch.setattr("servetune.tuning.served.maker.run_trial", lambda t: backend.build(t.order))

    def fail(*_, dynamo=True, **__):
        tries.append("newer" if dynamo else "tracing")
        raise ZeroDivisionError

    monkeypatch.setattr(torch.onnx, "export", fail)
    # Unlike monkeypatch, this restores the order too, and the first backend is the default.
    with mock.patch.dict(backends.DEVICES, exported="cpu"):
        yield tries


def test_nothing_is_exported_to_onnx_unless_a_backend_asks(rig, onnx_exports):
    for name in set(backends.DEVICES) - {"exported"}:
        del backends.DEVICES[name]
    worker = rig("Classifier", backends="auto")
    engine = worker.tune()["engine"]
    assert engine["backend"] == "exported" and not onnx_exports
    assert worker.check() == worker.check(batch=5) == engine["id"]


def test_each_exporter_fails_once_and_rules_out_only_who_needs_it(rig, onnx_exports):
    status = rig("Classifier", backends="auto").tune()
    assert status["engine"]["backend"] == "exported" and onnx_exports == ["newer", "tracing"]
    assert "cannot be exported to ONNX" in candidates(status)["onnxruntime"]["reason"]


def test_backends_of_another_device_alone_are_a_refusal(rig):
    (refusal,) = rig("Classifier", backends="tensorrt").status()["refusals"]
    assert (refusal["kind"], refusal["where"]) == ("setting", "backends")
    assert "onnxruntime" in refusal["remedy"]


def test_a_precision_that_no_backend_here_has_names_one_that_does(rig):
    status = rig("Classifier", precisions=["fp8", "fp32"]).tune()
    assert candidates(status)["fp8"]["reason"] == "it needs the backend tensorrt or inductor"


def test_another_backend_stands_in_for_the_default_and_the_status_says_what_to_install(
    rig, onnx_exports, monkeypatch
):
    def missing():
        raise Untunable("It is not installed.", "Install it.")

    monkeypatch.setattr(backends.get("onnxruntime"), "release", missing)
    status = rig("Classifier", backends="auto").tune()
    assert status["engine"]["backend"] == "exported"
    assert "goes without onnxruntime. It is not installed. Install it." in str(status["events"])
