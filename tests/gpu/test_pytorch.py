"""The loop on a private copy of the module, replayed as CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers

from gpu.served import loaded, serving, turned_away
from servetune.backends.tensorrt.backend import TensorRT
from servetune.errors import Untunable
from servetune.traffic.drift import NOT_FINITE, OUTSIDE_PROFILES
from support.rig import candidates

pytestmark = pytest.mark.gpu
COPY = {"device": "cuda", "backends": ["pytorch"], "precisions": ["fp16"]}
HALF = 0.03


def test_it_serves_every_shape_with_no_export_where_tensorrt_is_missing(rig, monkeypatch):
    def missing(_):
        raise Untunable("TensorRT is not installed.", "Install it.")

    monkeypatch.setattr(TensorRT, "release", missing)
    monkeypatch.setattr("servetune.tuning.shapes.proved.export", None)
    worker = rig("Bert", **COPY | {"backends": ["tensorrt", "pytorch"]})
    assert list(candidates(worker.tune(400))) == ["pytorch-fp16"]
    engine = serving(worker, "fp16", backend="pytorch")
    assert loaded(worker).route.envelope.limits[1] == (0, 99)
    for batch, length in [(1, 32), (1, 9), (1, 48), (5, 20), (8, 3), (1, 1)]:
        assert worker.check(batch=batch, length=length, tolerance=HALF) == engine
    assert turned_away(worker, batch=9) == OUTSIDE_PROFILES
    assert {weight.dtype for weight in worker.model.parameters()} == {torch.float32}


def test_answers_stay_right_while_another_thread_loads_and_captures(rig):
    worker = rig("Bert", **COPY)
    worker.tune(400)
    worker.tuner.board.take_turns = True

    def reload():
        for _ in range(3):
            worker.store.change(lambda current: current.but(reloads=current.reloads + 1))
            worker.tuner.follow()

    with ThreadPoolExecutor(1) as pool:
        calls = [worker.make_call() for _ in range(16)]
        expected = [worker.call(*args, **kwargs).logits for args, kwargs in calls]
        done = pool.submit(reload)
        while not done.done():
            for (args, kwargs), logits in zip(calls, expected):
                found = worker.call(*args, **kwargs).logits
                torch.testing.assert_close(found, logits, atol=HALF, rtol=0)
        done.result()
    assert worker.check(tolerance=HALF) == serving(worker, backend="pytorch")


def test_a_branch_on_values_is_found_in_the_builder_and_runs_with_no_graph(rig):
    worker = rig(
        "BranchesOnValues", modules="model", **COPY | {"backends": ["pytorch", "tensorrt"]}
    )
    assert "values" in candidates(worker.tune(1500))["export"]["reason"]
    assert "copy.json.nographs" in loaded(worker).route.artifact.files
    for value in (1.0, -1.0, 1.0):
        call = (torch.full((1, 16), value).cuda(),), {}
        assert worker.check(call, tolerance=HALF) == serving(
            worker, backend="pytorch", captured=False
        )


def test_a_vision_transformer_is_captured(rig):
    def handler():
        torch.manual_seed(0)
        config = transformers.ViTConfig(
            image_size=32, hidden_size=64, num_attention_heads=2, num_hidden_layers=2
        )
        return SimpleNamespace(model=transformers.ViTModel(config, False).eval().cuda())

    def call():
        return (torch.rand(2, 3, 32, 32, device="cuda"),), {}

    worker = rig(handler, **COPY)
    worker.model, worker.plain = worker.holder.model, handler().model
    worker.tune(800, call)
    pixels = call()[0][0].clamp(0.1, 0.9)
    assert worker.check(((pixels,), {}), tolerance=HALF) == serving(worker, backend="pytorch")


def test_a_rare_input_that_overflows_goes_to_the_original(rig):
    worker = rig("Overflows", **COPY)
    worker.tune(400)
    (x,), _ = worker.make_call()
    x[0, 1] = x[0, 0]
    assert turned_away(worker, ((x,), {})) == NOT_FINITE


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.2)])
def test_other_precisions_serve(rig, precision, tolerance):
    worker = rig("Classifier", gate={"min_agreement": 0.9}, **COPY | {"precisions": [precision]})
    worker.tune(1500)
    assert worker.check(tolerance=tolerance) == serving(worker, precision, backend="pytorch")
