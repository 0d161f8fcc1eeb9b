"""The guards inside a TensorRT engine and at its outputs, which are read after its run."""

import pytest
import torch

from support.rig import only

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda:0", "build_threads": 2}


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_call_that_saturates_goes_to_the_original(rig, monkeypatch, precision):
    only(monkeypatch, precision)
    worker = rig("Faint", precisions=[precision], gate={"min_neighbours": 0.5}, **GPU)
    worker.tune(400)
    assert [worker.check(tolerance=0.3) for _ in range(50)].count("original") <= 5
    (x,), _ = worker.make_call()
    x[0, 0] = 0
    assert worker.check(((x,), {})) == "original"
    worker.step()
    assert worker.status()["fallbacks"]["a quantized activation saturated"] >= 1


def test_close_calls_go_to_the_original(rig):
    worker = rig("Smooth", precisions=["fp16"], close_calls=0.03, **GPU)
    worker.tune(600)
    assert worker.check(tolerance=0.1) != "original"
    (x,), _ = worker.make_call()
    with torch.inference_mode():
        slope = (16 * worker.plain.classifier.weight @ worker.plain.body.weight)[0]
        x = x - worker.plain(x)["logits"][0, 0] * slope / slope.square().sum()
    assert worker.check(((x,), {})) == "original"
    worker.step()
    assert worker.status()["close_calls"] >= 1


def test_only_masks_like_the_proofs_are_padded(rig):
    worker = rig("Text", **GPU)
    worker.tune()
    (ids, mask), _ = worker.make_call(length=9, pad_to=13)
    assert worker.check(((ids, mask), {})) != "original"
    assert worker.check(((ids.flip(1), mask.flip(1)), {})) == "original"
