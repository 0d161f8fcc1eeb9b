"""Months of production in small: drift, shadow checks, other versions, and too little room."""

import gc
import os
import sys
import time
import weakref
from contextlib import nullcontext

import pytest
import torch

from servetune.backends.tensorrt import library
from servetune.control import operations
from servetune.model import identity
from servetune.model.route import LoadedRoute
from servetune.policy import FRESH_ROWS
from servetune.store.blobs import usage
from servetune.store.collect import collect
from servetune.store.manifests import Ban
from servetune.traffic.drift import OUTSIDE_PROFILES
from servetune.tuning import builder
from servetune.tuning.job.journal import Journal
from support.rig import candidates, only


def test_growing_lengths_are_answered_at_once_and_end_in_a_better_engine(tuned):
    worker = tuned(cooldown=0, drift_window=100)
    old = worker.check()
    worker.send(400)
    assert not worker.jobs

    lengths = [1444, 1182, 614, 1743]
    assert {worker.check(length=length) for length in lengths} == {"original"}
    worker.send(400, lambda: worker.make_call(length=lengths.append(lengths.pop(0)) or lengths[0]))
    assert worker.status()["fallbacks"][OUTSIDE_PROFILES] == 404
    new = worker.build()["engine"]["id"]
    assert {worker.check(length=length) for length in lengths} == {new} != {old}

    assert old in worker.order(operations.rollback)
    worker.send(2)
    assert worker.check() == old


def test_drift_waits_for_the_cooldown(tuned):
    worker = tuned(cooldown="1h", drift_window=100)
    worker.send(400, length=300)
    assert not worker.jobs and "The next build is in" in worker.status()["why"]


def spoil(worker, monkeypatch, run):
    loaded = worker.tuner.states[0].live.loaded
    sound = loaded.run
    monkeypatch.setattr(
        loaded, "run", lambda inputs, shapes, then: then(run(sound(inputs, shapes)))
    )


def test_shadow_checks_withdraw_a_wrong_engine_on_every_worker(tuned, monkeypatch):
    worker, other = tuned(shadow_share=1, shadow_budget=1), tuned()
    for _ in range(6):
        worker.send(20)
    assert worker.tuner.heartbeat.shadow_rows >= 50 and worker.check() != "original"
    spoil(worker, monkeypatch, lambda outputs: [-outputs[0]])
    for _ in range(6):
        worker.send(10)
    other.step()
    assert worker.check() == other.check() == "original"
    assert "shadow checks found" in other.status()["why"]


def test_shadow_checks_stay_within_their_budget(tuned):
    worker = tuned(shadow_share=1, shadow_budget=0)
    worker.send(100)
    assert worker.tuner.heartbeat.shadow_rows == 0


def test_repeated_errors_withdraw_an_engine_but_not_for_ever(tuned, monkeypatch):
    worker = tuned(cooldown=0)
    spoil(worker, monkeypatch, lambda outputs: outputs[9])
    assert {worker.check() for _ in range(5)} == {"original"}
    worker.step()
    worker.step()
    assert "raised 5 errors" in worker.status()["why"] and worker.status()["engine"] is None
    assert worker.tune()["builds"][-1]["trigger"] == "engine withdrawn"


def test_samples_are_replayed_once_for_an_engine_that_turns_them_all_away(tuned, monkeypatch):
    worker, replays = tuned(), []
    worker.send(20, length=300)
    state = worker.tuner.states[0]
    monkeypatch.setattr(state, "replay", lambda x, real=state.replay: replays.append(x) or real(x))
    worker.order(operations.reload)
    for _ in range(10):
        worker.step()
    assert len(replays) <= 5
    worker.send(2)
    assert worker.check() != "original"


def test_a_build_that_is_stopped_after_publishing_does_not_end_tuning(tuned):
    worker = tuned(cooldown=0, drift_window=100)
    worker.order(operations.rebuild)
    worker.step()
    journal = Journal(worker.jobs[-1], worker.store)
    journal.report(worker.store.ledger().builds[0].candidates[0])
    journal.cut_short("it took too long.", final=True)
    worker.jobs.clear()
    worker.send(400, length=300)
    assert worker.jobs[0].order.trigger == "traffic left the profiles"


def test_an_undecided_candidate_is_judged_again_with_no_rebuild(rig, monkeypatch):
    worker = rig("Classifier", precisions=["int8"], min_samples=40)
    worker.send(40)
    status = worker.build()
    assert status["engine"] is None and candidates(status)["int8-static"]["verdict"] == "undecided"
    monkeypatch.delattr("servetune.tuning.served.maker.run_trial")
    worker.send(1600)
    status = worker.build()
    assert status["engine"]["precision"] == "int8" and len(status["builds"]) == 1


def test_after_a_withdrawal_a_candidate_is_judged_again_on_the_new_traffic_alone(rig, monkeypatch):
    worker = rig("Classifier", precisions=["int8"], min_samples=40, cooldown=0)
    only(monkeypatch, "int8-static")
    worker.send(40)
    worker.build()
    withdrawn = time.time()
    worker.store.ban(Ban(engine="old", kind="withdrawn", reason="It was wrong.", time=withdrawn))
    worker.send(40)
    assert worker.build()["builds"][-1]["trigger"] == "engine withdrawn"
    worker.send(200)
    order = worker.jobs[-1].order
    assert order.trigger == FRESH_ROWS
    assert (order.tasks[0].since, order.tasks[0].only_since) == (withdrawn, True)


def test_scales_and_the_export_are_reused_while_the_samples_are_the_same(rig, monkeypatch):
    worker = rig("Image", precisions=["int8"], search_time=0)
    worker.send()
    first = candidates(worker.build())["int8-balanced"]
    monkeypatch.delattr("servetune.tuning.served.source.collect_ranges")
    monkeypatch.delattr("servetune.tuning.shapes.proved.export")
    worker.order(operations.rebuild)
    assert candidates(worker.build())["int8-balanced"]["verdict"] == first["verdict"] != "failed"


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_new_weights_start_from_the_samples_and_never_from_the_engines(tuned, version):
    worker = tuned(seed=1, version=version)
    assert worker.check() == "original" and worker.jobs
    if version == "2.0":
        assert worker.build()["engine"]["id"] == worker.check()


def test_an_engine_of_other_hardware_or_another_release_is_not_loaded(tuned, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "0.1")
    worker = tuned()
    assert worker.check() == "original" and worker.jobs


def test_a_truncated_engine_is_built_again(tuned, tmp_path, monkeypatch):
    monkeypatch.setattr("servetune.policy._FIRST_RETRY", 0)
    monkeypatch.setattr("servetune.serving.adopter._FIRST_RETRY", 0)
    for path in (tmp_path / "home").glob("models/*/targets/*/files/*/*"):
        os.truncate(path, path.stat().st_size // 2)
    worker = tuned()
    assert worker.check() == "original"
    assert worker.build()["builds"][-1]["trigger"] == "engine damaged"
    assert worker.check() != "original"


def test_no_engine_is_left_behind_by_good_or_failed_swaps(tuned, monkeypatch):
    worker, alive = tuned(), weakref.WeakSet()
    monkeypatch.setattr(LoadedRoute, "warm", lambda route: alive.add(route))
    for index in range(100):
        with monkeypatch.context() as patch:
            if index % 2 == 0:
                patch.setattr("servetune.serving.adopter.distances", lambda *_: [9.0])
            worker.store.change(lambda current: current.but(reloads=current.reloads + 1))
            worker.tuner.follow()
        assert bool(worker.tuner.adopter.problem) == (index % 2 == 0)
        assert worker.check() != "original"
    gc.collect()
    assert len(alive) == 1


def test_a_gpu_without_tensorrt_says_what_to_install(rig, monkeypatch, caplog):
    def on_a_gpu(*_, describe=identity.hardware_of):
        return describe(torch.device("cuda:0"), ["tensorrt"])

    monkeypatch.setattr(identity, "hardware_of", on_a_gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    monkeypatch.setattr(library, "load_library", library.load_library.__wrapped__)
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    worker = rig("Text")
    assert worker.check() == "original"
    assert "servetune[tensorrt]" in worker.status()["why"] and "servetune[tensorrt]" in caplog.text


def test_too_little_memory_for_a_second_engine_or_a_build_is_said(tuned, monkeypatch):
    worker = tuned()
    engine = worker.check()
    monkeypatch.setattr("servetune.model.memory.free_memory", lambda: 0)
    worker.store.change(lambda current: current.but(reloads=current.reloads + 1))
    worker.order(operations.rebuild)
    worker.step()
    assert "a second engine needs about" in worker.status()["why"] and worker.check() == engine

    job = worker.jobs[-1]
    journal = Journal(job, worker.store)
    with builder._concluding(journal):
        builder._load(job, worker.tuner.model, worker.home, nullcontext())
    journal.close()
    build = worker.status()["builds"][-1]
    assert build["outcome"] == "skipped" and "of host memory" in build["reason"]


def test_collecting_keeps_what_serves_and_meets_the_budget(tuned):
    worker = tuned()
    worker.send(600)
    model, engine = worker.tuner.model, worker.check()
    blobs = model.store.documents.blobs
    blobs.put(f"{model.target('stopped').prefix}/files/a/model.onnx", bytes(10**6))
    budget = usage(blobs, model.prefix)[0] - 10**6 - 200_000
    collect(model, worker.tuner.settings.model_copy(update={"disk_budget": budget}))
    assert usage(blobs, model.prefix)[0] <= budget and "stopped" not in model.targets()
    assert engine in worker.order(operations.reload) and worker.check() == engine

    collect(model, worker.tuner.settings.model_copy(update={"max_sample_age": 1e-3}))
    assert not list(worker.home.glob("models/*/traffic/*/samples/*"))


def test_calls_that_come_while_others_are_being_stored_are_recorded_too(rig):
    worker = rig("Classifier")
    worker.send(5)
    worker.tuner.recorders.take(worker.tuner.states)
    for args, kwargs in (worker.make_call() for _ in range(40)):
        worker.call(*args, **kwargs)
    assert len(worker.tuner.states[0].pending) == 40
