"""The guards inside a TensorRT engine and at its outputs, which are read after its run."""

import pytest
import torch

from gpu.served import loaded, serving, turned_away
from servetune.model.route import ODD_MASK
from servetune.traffic.drift import CLOSE_CALL, SATURATED
from support.rig import only

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda:0", "build_threads": 2}


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_call_that_saturates_goes_to_the_original(rig, monkeypatch, precision):
    only(monkeypatch, precision)
    worker = rig("Faint", precisions=[precision], gate={"min_neighbours": 0.5}, **GPU)
    worker.tune(400)
    answered = [worker.check(tolerance=0.3) for _ in range(50)]
    assert answered.count(serving(worker, precision)) >= 45
    assert loaded(worker).route.label.partition("+")[0] == precision
    (x,), _ = worker.make_call()
    x[0, 0] = 0
    assert turned_away(worker, ((x,), {})) == SATURATED
    worker.step()
    assert worker.status()["fallbacks"][SATURATED] >= 1


def test_close_calls_go_to_the_original(rig):
    worker = rig("Smooth", precisions=["fp16"], close_calls=0.03, **GPU)
    worker.tune(600)
    assert worker.check(tolerance=0.1) == serving(worker, "fp16")
    (x,), _ = worker.make_call()
    with torch.inference_mode():
        slope = (16 * worker.plain.classifier.weight @ worker.plain.body.weight)[0]
        x = x - worker.plain(x)["logits"][0, 0] * slope / slope.square().sum()
    assert turned_away(worker, ((x,), {})) == CLOSE_CALL
    worker.step()
    assert worker.status()["close_calls"] >= 1


def test_of_a_batch_the_original_answers_the_close_rows(rig):
    worker = rig("Smooth", backends=["pytorch"], precisions=["fp16"], close_calls=0.03, **GPU)
    worker.tune(300, batch=4)
    (x,), _ = worker.make_call(batch=4)
    with torch.inference_mode():
        slope = (16 * worker.plain.classifier.weight @ worker.plain.body.weight)[0]
        wanted = x.new_tensor([3, 3, 0, 3]) - worker.plain(x)["logits"][:, 0]
        x = x + wanted[:, None] * slope / slope.square().sum()
        (engines,) = loaded(worker)([x])
    found = worker.call(x)["logits"]
    assert worker.answered_by == serving(worker, "fp16", backend="pytorch")
    assert found[[0, 1, 3]].equal(engines[[0, 1, 3]]) and not found[2].equal(engines[2])
    assert found[2].abs().max() < 1e-4 and worker.tuner.states[0].fallbacks[CLOSE_CALL] == 1


def test_only_masks_like_the_proofs_are_padded(rig):
    worker = rig("Text", **GPU)
    worker.tune()
    (ids, mask), _ = worker.make_call(length=9, pad_to=13)
    assert worker.check(((ids, mask), {})) == serving(worker)
    assert turned_away(worker, ((ids.flip(1), mask.flip(1)), {})) == ODD_MASK
