"""Traffic and models on which tuning could wait, or give up, for ever."""

import itertools
import time
from types import SimpleNamespace

import pytest
import torch

from servetune.traffic import reservoir
from servetune.tuning.original.module import Original
from support import zoo


def repeating(worker, distinct):
    return itertools.cycle([worker.make_call() for _ in range(distinct)]).__next__


def later(monkeypatch, seconds):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + seconds)
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + seconds)


def test_twenty_distinct_inputs_are_tuned_and_more_bring_another_build(rig):
    worker = rig("Classifier")
    calls = repeating(worker, 20)
    worker.tune(500, calls)
    assert worker.check(calls()) != "original" and not worker.jobs
    worker.send(400)
    assert worker.jobs[0].order.trigger == "enough samples"


def test_too_few_distinct_inputs_name_the_setting(rig):
    worker = rig("Classifier")
    worker.send(500, repeating(worker, 3))
    assert "lower servetune.min_samples" in worker.status()["why"]


def test_a_candidate_that_repeats_cannot_decide_says_so(rig):
    worker = rig("Smooth", precisions=["int8"], search_time=0)
    worker.send(500, repeating(worker, 30))
    why = worker.build()["why"]
    assert "stays undecided" in why and "servetune.precisions" in why


def test_calls_of_which_few_fit_the_sample_are_tuned(rig):
    worker = rig("Image", max_sample_bytes="40kB")
    assert worker.tune(40)["engine"]["routes"][0]["rows"] < 15


def test_traffic_too_slow_to_reach_min_samples_is_tuned(rig, monkeypatch):
    worker = rig("Classifier", max_sample_age="1h")
    worker.send(30)
    assert not worker.jobs
    later(monkeypatch, 2000)
    assert worker.build()["state"] == "tuned"


def test_repeats_are_recorded_again_when_their_samples_expire(rig, monkeypatch):
    worker = rig("Classifier", max_sample_age="1h")
    old, kept = repeating(worker, 20), repeating(worker, 30)
    worker.send(20, old)
    later(monkeypatch, 2000)
    worker.send(30, kept)
    later(monkeypatch, 2000)
    worker.step()
    assert worker.status()["rows"] == 30
    worker.send(20, old)
    assert worker.status()["rows"] == 50


def test_a_larger_sample_is_not_sorted_more_for_each_call(rig, monkeypatch):
    select, sorted_entries = reservoir.select, []

    def counting(entries, **caps):
        sorted_entries.append(len(entries))
        return select(entries, **caps)

    monkeypatch.setattr(reservoir, "select", counting)
    monkeypatch.setattr(time, "monotonic", lambda: 1e9)  # no listing falls due
    worker = rig("Classifier", max_samples=10_000, min_samples=10_000)
    worker.send(3000)
    assert worker.status()["rows"] == 3000 and sum(sorted_entries) < 3000


@pytest.mark.parametrize("model", ["NamedLikeANode", "AdditiveMask"])
def test_an_output_called_embedding_and_a_mask_of_minus_infinity_are_tuned(rig, model):
    worker = rig(model)
    worker.tune()
    assert worker.check() != "original"


@pytest.mark.parametrize(("name", "state"), [("logits", "tuned"), ("logit", "untuned")])
def test_a_kind_may_be_set_for_an_output_of_one_of_two_modules(rig, name, state):
    def two():
        return SimpleNamespace(named=zoo.make("Smooth"), bare=zoo.make("Classifier"))

    worker = rig(two, gate={"outputs": {name: "labels"}})
    for _ in range(220):
        with torch.inference_mode():
            worker.holder.named(torch.randn(1, 64, generator=worker.draw))
            worker.holder.bare(torch.randn(1, 16, generator=worker.draw))
    status = worker.build()
    assert status["state"] == state
    if state == "tuned":
        kinds = [route["outputs"] for route in status["engine"]["routes"]]
        assert {"logits": "labels"} in kinds and len(kinds) == 2
    else:
        assert "Did you mean logits" in status["why"]


def test_memory_that_runs_out_in_a_trial_of_shapes_is_not_final(rig, monkeypatch):
    monkeypatch.setattr("servetune.policy._FIRST_RETRY", 0)
    worker, call = rig("Classifier"), Original.__call__
    worker.send()

    def only_single_rows_fit(original, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return call(original, inputs)

    with monkeypatch.context() as patch:
        patch.setattr(Original, "__call__", only_single_rows_fit)
        assert worker.build()["builds"][-1]["outcome"] == "skipped"
    worker.build()
    assert worker.check(batch=3) != "original"
