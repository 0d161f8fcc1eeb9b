"""An engine answers only what it was proved on: rare outcomes, odd inputs and close calls."""

import pytest
import torch

from servetune.backends.onnx.session import saturates
from servetune.store.samples import decode_sample
from support import traps
from support.rig import candidates, only, timed


def differing(worker, calls, decide):
    with torch.inference_mode():
        pairs = [(worker.call(*args), worker.plain(*args)) for args, _ in calls]
    return sum(not decide(a["logits"]).equal(decide(b["logits"])) for a, b in pairs)


def top(logits):
    return logits.argmax(1)


def test_an_engine_that_loses_a_rare_class_does_not_serve(rig, monkeypatch):
    only(monkeypatch, "int8-dynamic")
    worker = rig("Fraud", precisions=["int8"], search_time=0)
    worker.send(1500, rate=0.012, large=0.4)
    found = candidates(worker.build())["int8-dynamic"]
    assert differing(worker, [worker.make_call(rate=1, large=0.4) for _ in range(50)], top) == 0
    assert found["verdict"] == "refuse" and "class 1 of logits" in found["reason"]


def test_a_more_exact_engine_serves_until_a_rare_class_has_been_seen(rig, monkeypatch):
    only(monkeypatch, "int8-dynamic", "fp32")
    timed(monkeypatch, original=10, fp32=5, int8_dynamic=1)
    worker = rig("Fraud", precisions=["int8", "fp32"])
    status = worker.tune(600, rate=0)
    assert status["engine"]["label"] == "fp32" and "class 1 of logits has no row" in status["why"]


def test_a_full_sample_keeps_rare_outcomes_and_the_means_stay_fair(rig, monkeypatch):
    only(monkeypatch, "int8-dynamic")
    worker = rig("Fraud", precisions=["int8"], search_time=0, max_samples=400)
    worker.send(8000, rate=0.004)
    traffic = worker.tuner.model.traffic(worker.tuner.states[0].id)
    stored = [decode_sample(traffic.sample(entry)) for entry in traffic.entries()]
    frauds = sum(int(sample.inputs[0][0, 0] > 1000) for sample in stored)
    assert frauds >= 12 and len(stored) <= 410  # by chance alone, 1.6 of the 32
    found = candidates(worker.build())["int8-dynamic"]
    assert found["verdict"] == "refuse" and found["figures"]["logits.agreement"] > 0.975


def test_scores_that_may_be_labels_are_judged_as_labels_too(rig, monkeypatch):
    only(monkeypatch, "int8-dynamic")
    worker = rig("Tags", precisions=["int8"], search_time=0)
    worker.send(1500)
    found = candidates(worker.build())["int8-dynamic"]
    assert differing(worker, [worker.make_call() for _ in range(300)], lambda x: x > 0) == 0
    assert found["figures"]["logits.agreement"] == 1 and found["verdict"] == "refuse"


def test_a_call_that_saturates_the_engine_goes_to_the_original(rig):
    worker = rig("Loudness", precisions=["int8"], gate={"min_neighbours": 0.8})
    assert worker.tune(400)["engine"]["label"] == "int8-balanced"
    usual = [worker.check(tolerance=0.05) for _ in range(50)]
    assert usual.count("original") <= 5
    (power,), _ = worker.make_call()
    half_silent = torch.cat([power[..., :8], 0 * power[..., 8:]], dim=2)
    for quiet in (0 * power, half_silent, torch.cat([power] * 5 + [0 * power])):
        assert worker.check(((quiet,), {})) == "original"
    worker.step()
    assert worker.status()["fallbacks"]["a quantized activation saturated"] >= 3


@pytest.fixture(scope="module")
def smooth_home(tmp_path_factory):
    from support.rig import Rig

    folder = tmp_path_factory.mktemp("smooth")
    with pytest.MonkeyPatch.context() as patch:
        only(patch, "int8-dynamic")
        worker = Rig(folder / "workerz", "Smooth", home=folder / "home", precisions=["int8"])
        worker.tune(1500)
    worker.close()
    return folder / "home"


def test_close_calls_go_to_the_original_within_their_budget(rig, smooth_home):
    flips, counted = {}, {}
    ample = 0.06 if saturates() else 0.03  # with 7-bit weights, 4.5% of the calls are close
    for budget in (0, 0.002, ample):
        worker = rig("Smooth", home=smooth_home, precisions=["int8"], close_calls=budget)
        worker.send(3)
        draw = torch.Generator().manual_seed(5)
        flips[budget] = differing(worker, [traps.Smooth.call(draw) for _ in range(4000)], top)
        counted[budget] = worker.tuner.states[0].fallbacks["close call"]
        assert counted[budget] <= budget * 4003
        worker.step()
    assert flips[0] >= 10 and flips[ample] <= 2 and counted[0.002] > 0
    assert worker.status()["close_calls"] == sum(counted.values())


@pytest.mark.parametrize("traffic", ["single rows", "batches"])
def test_an_odd_row_does_not_change_the_answers_of_its_batch(
    rig, smooth_home, monkeypatch, traffic
):
    only(monkeypatch, "int8-dynamic")
    home = {"home": smooth_home} if traffic == "single rows" else {}
    worker = rig("Smooth", precisions=["int8"], **home)
    worker.send(3) if home else worker.tune(400, batch=4)
    (x,), _ = worker.make_call(batch=3)
    x /= 20
    before = worker.call(x)["logits"][:2]
    x[2, 0] = 4
    assert worker.call(x)["logits"][:2].equal(before) and worker.answered_by != "original"


def test_scores_with_no_batch_axis_have_close_calls_too(rig, monkeypatch):
    only(monkeypatch, "int8-dynamic")
    worker = rig("Squeezed", precisions=["int8"], close_calls=0.03)
    worker.tune(1500)
    worker.send(1000)
    assert 5 <= worker.status()["close_calls"] <= 30


def test_rows_that_depend_on_each_other_are_not_run_apart(rig, monkeypatch):
    only(monkeypatch, "int8-dynamic")
    worker = rig("MixesRows", precisions=["int8"])
    worker.tune(1500)
    assert worker.check(batch=4, tolerance=0.5) != "original"


def test_blocks_are_more_exact_than_one_scale(rig, monkeypatch):
    only(monkeypatch, "int8-dynamic", "int8-blocks")
    worker = rig("Fraud", precisions=["int8"], search_time=0)
    worker.send(1500, rate=0.1)
    assert worker.build()["engine"]["label"] == "int8-blocks"
    assert differing(worker, [worker.make_call(rate=1) for _ in range(50)], top) == 0


def test_a_tiny_constant_is_not_optimized_away(rig):
    worker = rig("Epsilon")
    worker.tune()
    assert worker.check(((torch.full((1, 64), 1e-12),), {})) != "original"


def test_only_padding_like_the_proofs_is_cut(rig):
    worker = rig("LastToken")
    assert worker.tune(pad_to=64)["engine"]["label"] == "fp32+cut"
    (ids, mask), _ = worker.make_call(length=10, pad_to=64)
    hidden_text = ids.clone()
    hidden_text[0, 10:20] = 7
    assert worker.check(((hidden_text, mask), {})) != "original"
    assert worker.check(((ids, 0 * mask), {})) == "original"
    assert worker.check(((ids.repeat(2, 1), torch.cat([mask, 0 * mask])), {})) == "original"


def test_shadow_checks_favour_a_rare_outcome(rig, monkeypatch):
    """The fault: one fraud in two is missed, narrowly. Even checks would meet four frauds."""
    worker = rig("Fraud", shadow_share=0.02, shadow_budget=1)
    worker.tune(600, rate=0.02)
    runner = worker.tuner.states[0].live.loaded.runner
    sound = runner.run

    def faulty(inputs, shapes, then):
        (logits,) = sound(inputs, shapes)
        missed = inputs[0][0, 0] > 2250
        return then([torch.tensor([[0.1, -0.1]]) if missed else logits])

    monkeypatch.setattr(runner, "run", faulty)
    worker.send(5000)
    assert "class 1 of logits" in worker.status()["why"] and worker.check() == "original"
