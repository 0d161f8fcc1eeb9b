"""With threads to spare, candidates are built while earlier ones are judged."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from library import toys
from servetune.errors import explained
from servetune.tuning.calibration.scales import observe
from servetune.tuning.served import maker, source
from servetune.tuning.source import ModelSource
from servetune.tuning.turns import TURNS
from support.rig import candidates

BOTH = {"precisions": ["fp32", "int8"], "threads": 1}


@pytest.fixture
def apart(rig, monkeypatch):
    """For each label, whether another thread built it. The machine has eight cores."""
    found, usual, own = {}, maker.run_trial, threading.current_thread()

    def run_trial(trial):
        found[trial.order.recipe.label] = threading.current_thread() is not own
        usual(trial)

    monkeypatch.setattr(maker, "run_trial", run_trial)
    monkeypatch.setattr(source, "usable_cores", lambda: 8)
    monkeypatch.setattr(source, "free_memory", lambda: 2**36)
    return found


def test_each_is_built_apart_and_calibrated_while_no_call_is_timed(rig, monkeypatch, apart):
    locked, usual = [], ModelSource.order

    def order(*arguments, **more):
        locked.append(TURNS._worker == threading.get_ident())
        return usual(*arguments, **more)

    monkeypatch.setattr(ModelSource, "order", order)
    worker = rig("Smooth", build_threads=3, **BOTH)
    worker.send(600)
    found = candidates(status := worker.build())
    labels = "int8-smoothed", "fp32"
    assert all(apart[label] and found[label]["verdict"] != "failed" for label in labels)
    assert all(locked) and worker.check(tolerance=0.2) == status["engine"]["id"]


def test_calibration_gives_way_to_a_race_between_two_batches(tmp_path):
    model, events, begun = toys.mlp(tmp_path / "mlp.onnx"), [], threading.Event()

    def calibrate():
        with TURNS.working():
            for _ in observe(model, toys.mlp_feeds(3), 1, lambda _: ["hidden"]):
                begun.set()
                while not (events or TURNS._timed):
                    time.sleep(0.01)
                events.append("batch")

    with ThreadPoolExecutor(1) as pool:
        calibration = pool.submit(calibrate)
        assert begun.wait(60)
        with TURNS.timing():
            events.append("call")
        calibration.result(60)
    assert events == ["batch", "call", "batch", "batch"]


@pytest.mark.parametrize("lack", ["threads", "cores", "memory"])
def test_with_nothing_to_spare_they_take_turns(rig, monkeypatch, apart, lack):
    if lack == "cores":
        monkeypatch.setattr(source, "usable_cores", lambda: 1)
    if lack == "memory":
        monkeypatch.setattr(source, "free_memory", lambda: 2**30)
    rig("Smooth", build_threads=1 if lack == "threads" else 3, threads=1).tune()
    assert apart == {"fp32": False}


def test_an_error_in_another_thread_quotes_no_sample(rig, monkeypatch, apart):
    def order(*_, **__):
        with explained("Calibration failed", "Check it."):
            raise ValueError("token 4711")

    monkeypatch.setattr(ModelSource, "order", order)
    worker = rig("Smooth", build_threads=3, threads=1)
    worker.send()
    why = worker.build()["why"]
    assert "Calibration failed" in why and "4711" not in why
