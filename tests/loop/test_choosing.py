"""Which of the candidates that pass serves, and what a withdrawal or a new gate does to it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from servetune.backends.interface import Recipe
from servetune.backends.onnx.quantizing import convert
from servetune.backends.onnxruntime.backend import OnnxRuntime
from servetune.control import operations
from servetune.errors import ServeTuneError
from servetune.model.route import LoadedRoute
from servetune.store.manifests import Route
from servetune.tuning.judging.gate import Gate
from support import traps
from support.rig import candidates, only, quick_trial, timed

BOTH = {"precisions": ["fp32", "int8"], "min_speedup": 1.1}


@pytest.mark.parametrize(
    ("order", "int8_ms", "rest", "serves"),
    [
        (["fp32", "int8-dynamic"], 1.88, 0, "fp32"),
        (["int8-dynamic", "fp32"], 1.88, 0, "fp32"),
        (["fp32", "int8-dynamic"], 1, 0, "int8-dynamic"),
        (["fp32", "int8-dynamic"], 1, 2, "fp32"),
        (["fp32"], 1, 20, None),
    ],
)
def test_accuracy_is_spent_only_on_time_that_the_handler_saves(
    rig, monkeypatch, order, int8_ms, rest, serves
):
    only(monkeypatch, *order)
    timed(monkeypatch, original=10, fp32=2, int8_dynamic=int8_ms)
    worker = rig("Smooth", **BOTH)
    monkeypatch.setattr(worker.tuner.board.stopwatch, "rest", lambda: {"model": rest})
    worker.send(1500)
    status = worker.build()
    assert (status["engine"] or {}).get("label") == serves
    assert serves or "min_speedup: 0" in status["why"]


def test_the_worker_tells_the_builder_how_much_of_the_handler_is_the_module(rig):
    worker = rig("Smooth", min_samples=20)
    for _ in range(20):
        with worker.tuner.board.request():
            worker.call(*worker.make_call()[0])
            assert worker.tuner.board.shared.laps[0][0] == "model"
    worker.step()
    assert worker.jobs[0].rest["model"] > 0


def test_nothing_slower_than_the_original_is_published_or_kept(rig, monkeypatch):
    times = timed(monkeypatch, original=10, fp32=2, int8_dynamic=12)
    worker = rig("Smooth", **BOTH)
    with monkeypatch.context() as patch:
        only(patch, "fp32")
        worker.tune(1500)
    times["fp32"] = 20
    only(monkeypatch, "int8-dynamic")
    worker.order(operations.rebuild)
    status = worker.build()
    assert status["engine"] is None and "as long as the original" in str(status["events"])


@pytest.mark.parametrize(("int8_ms", "is_built"), [(12, False), (1.5, True)])
def test_a_precision_that_lost_on_speed_gets_no_second_try(rig, monkeypatch, int8_ms, is_built):
    only(monkeypatch, "int8-dynamic", "int8-blocks", "fp32")
    timed(monkeypatch, original=10, fp32=2, int8_dynamic=int8_ms, int8_blocks=5)
    worker = rig("Smooth", **BOTH, search_time=0, gate={"max_probability_shift": 1e-5})
    found = candidates(worker.tune())
    assert found["int8-dynamic"]["verdict"] != "pass"
    assert (found["int8-blocks"]["verdict"] != "skipped") == is_built


def test_nor_does_one_that_lost_a_race_in_which_the_original_was_slow(rig, monkeypatch):
    def run_trial(trial):
        times["original"] = 10 if trial.order.recipe.label == "fp32" else 40
        quick_trial(trial)

    only(monkeypatch, "fp32", "int8-dynamic", "int8-blocks")
    times = timed(monkeypatch, original=10, fp32=2, int8_dynamic=4, int8_blocks=5)
    gated = BOTH | {"min_speedup": 0}  # however slow
    worker = rig("Smooth", **gated, search_time=0, gate={"max_probability_shift": 1e-5})
    monkeypatch.setattr("servetune.tuning.served.maker.run_trial", run_trial)
    found = candidates(worker.tune())
    assert found["int8-dynamic"]["speedup"] > found["fp32"]["speedup"]
    assert found["int8-blocks"]["reason"] == "int8-dynamic is 0.50 times as fast as fp32"


@pytest.mark.parametrize(("fp8_ms", "second_try"), [(12, "skipped"), (1.5, "failed")])
def test_one_that_failed_is_as_slow_as_the_other_of_8_bits(rig, monkeypatch, fp8_ms, second_try):
    def run_trial(trial):
        if trial.order.recipe.precision == "int8":
            raise ServeTuneError("It has no convolution in this precision.")
        if trial.order.recipe.precision == "fp8":  # which the CPU lacks
            trial = trial.but(order=trial.order.but(recipe=first))
        quick_trial(trial)

    first = Recipe("int8-dynamic", "int8")
    second = Recipe("int8-blocks", "int8", unless=("int8",))
    recipes = [Recipe("fp32", "fp32"), Recipe("fp8", "fp8"), first, second]
    worker = rig(
        "Smooth", backends=["onnxruntime"], precisions=None, search_time=0, min_speedup=1.1
    )
    monkeypatch.setattr(OnnxRuntime, "candidates", lambda *_: recipes)
    monkeypatch.setattr("servetune.tuning.served.maker.run_trial", run_trial)
    timed(monkeypatch, original=10, fp32=2, fp8=fp8_ms)
    found = candidates(worker.tune())
    assert [found[r.label]["verdict"] for r in (first, second)] == ["failed", second_try]


@pytest.mark.parametrize(("fp32_ms", "is_gated"), [(1.05, True), (2, False)])
def test_only_a_candidate_that_could_win_is_gated(rig, monkeypatch, fp32_ms, is_gated):
    only(monkeypatch, "int8-dynamic", "fp32")
    timed(monkeypatch, original=10, fp32=fp32_ms, int8_dynamic=1)
    worker = rig("Smooth", **BOTH)
    monkeypatch.setattr(worker.tuner.board.stopwatch, "rest", lambda: {"model": 0})
    fp32 = candidates(worker.tune(1500))["fp32"]
    assert fp32["speedup"] == round(10 / fp32_ms, 2) and bool(fp32["rows"]) == is_gated
    assert fp32["published"] if is_gated else "too slow to be worth gating" in fp32["reason"]


def test_the_search_gates_each_variant_on_rows_that_refused_no_other(rig, monkeypatch):
    only(monkeypatch, "int8-smoothed")
    examine, rows = Gate.examine, {}

    def noting(gate, route, exam, *more):
        before = set(exam.judged)
        verdict = examine(gate, route, exam, *more)
        rows.setdefault(route.route.label, set()).update(exam.judged - before)
        return verdict

    monkeypatch.setattr(Gate, "examine", noting)
    worker = rig("Detector", precisions=["int8"])
    worker.send(1500)
    worker.build()
    assert len(rows) >= 2 and all(rows.values())
    assert len(set().union(*rows.values())) == sum(map(len, rows.values()))


def test_a_published_engine_that_cannot_be_loaded_does_not_block_a_rebuild(tuned, monkeypatch):
    worker, warm, loads = tuned(), LoadedRoute.warm, []

    def first_one_fails(route):
        loads.append(route)
        return warm(route) if len(loads) > 1 else [][0]

    monkeypatch.setattr(LoadedRoute, "warm", first_one_fails)
    worker.order(operations.rebuild)
    assert worker.build()["builds"][-1]["outcome"] == "published"


def test_a_withdrawal_spares_other_routes_and_no_rollback_undoes_it(rig, monkeypatch):
    worker = rig("Classifier", shadow_share=1, shadow_budget=1, min_samples=100)

    def by_keyword():
        return (), {"x": worker.make_call()[0][0]}

    worker.tune(120)
    worker.tune(110, by_keyword)
    worker.send(2, by_keyword)
    runner = worker.tuner.states[0].live.loaded.runner
    sound = runner.run
    monkeypatch.setattr(runner, "run", lambda x, shapes, then: then([-sound(x, shapes)[0]]))
    for _ in range(6):
        worker.send(10)
    assert worker.check() == "original" != worker.check(by_keyword())

    worker.store.change(lambda current: operations._asking(99, current).but(rebuilds=0))
    worker.order(operations.rollback)
    worker.send(2)
    assert worker.check() == "original" and worker.status()["engine"] is None


def test_a_switch_that_flips_during_a_shadow_check_bans_nothing(rig, monkeypatch):
    worker = rig("Switched", shadow_share=1, shadow_budget=1)
    engine = worker.tune()["engine"]["id"]

    def as_a_request_would(compute):
        """From a thread of its own: what a module writes to itself is not steering."""
        with ThreadPoolExecutor(1) as request:
            request.submit(setattr, worker.model, "sign", -1).result()
            answer = compute()
            request.submit(setattr, worker.model, "sign", 1).result()
        return answer

    monkeypatch.setattr(traps.Switched, "meanwhile", as_a_request_would)
    for _ in range(5):
        worker.send(20)
    monkeypatch.undo()
    assert worker.check() == engine and not worker.store.current().bans


def as_released(worker):
    """Take from the stored routes all that the first gate did not know."""
    new = {"gated", "fillers", "row_by_row", "saturation", "margin_errors", "distance"}
    blank = {name: Route.model_fields[name].default for name in new}

    def outdated(current):
        engines = (e.but(routes=tuple(r.but(**blank) for r in e.routes)) for e in current.engines)
        return current.but(engines=tuple(engines))

    def with_old_exports(ledger):
        old = {k: a.but(export=a.export.but(exact=False)) for k, a in ledger.attempts.items()}
        return ledger.but(attempts=old)

    worker.store.change(outdated)
    worker.store.record(with_old_exports)
    worker.step()


def test_an_engine_of_the_first_gate_is_gated_again_and_serves_on(rig, monkeypatch):
    only(monkeypatch, "int8-dynamic")
    worker = rig("Smooth", precisions=["int8"])
    engine = worker.tune(1500)["engine"]["id"]
    as_released(worker)
    assert worker.check(tolerance=1) == engine
    monkeypatch.delattr("servetune.tuning.served.maker.run_trial")
    assert worker.build()["engine"]["id"] == engine and not worker.jobs
    route = worker.tuner.states[0].live.loaded.route
    assert route.margin_errors and route.row_by_row


def test_an_engine_of_the_first_gate_that_fails_the_new_one_is_replaced(rig, monkeypatch):
    worker = rig("Fraud", precisions=["int8", "fp32"], search_time=0)
    with monkeypatch.context() as patch:
        only(patch, "int8-dynamic")
        patch.setattr("servetune.accuracy.verdict._outcomes", lambda *_: ())
        patch.setattr(Gate, "check_corners", lambda *_: None)
        worker.tune(1500, rate=0.006)
    as_released(worker)
    only(monkeypatch, "fp32")
    status = worker.build()
    assert status["engine"]["label"] == "fp32" and "class 1" in str(status["events"])


def test_an_old_engine_with_no_guard_inside_serves_until_it_is_replaced(rig, monkeypatch):
    worker = rig("Loudness", precisions=["int8"], gate={"min_neighbours": 0.8})
    with monkeypatch.context() as patch:
        patch.setattr("servetune.tuning.served.maker.run_trial", unguarded_trial)
        old = worker.tune(400)["engine"]["id"]
    as_released(worker)
    status = worker.build()
    assert status["engine"]["id"] != old and not any(e["banned"] for e in status["engines"])
    assert worker.check(((torch.zeros(1, 32, 16),), {})) == "original"


def test_an_old_engine_that_lacks_a_tiny_constant_is_replaced(rig, monkeypatch):
    worker = rig("Epsilon")
    with monkeypatch.context() as patch:
        patch.setattr("servetune.tuning.original.export.exact_patterns", contextlib.nullcontext)
        worker.tune()
    as_released(worker)
    worker.build()
    assert worker.check(((torch.full((1, 64), 1e-12),), {})) != "original"


def unguarded_trial(trial):
    convert(trial.order.source, trial.order.engine, "int8", ranges=trial.order.ranges)


@pytest.mark.parametrize(("rows", "is_tried"), [(4, False), (100, True)])
def test_calibrated_int8_follows_a_dynamic_one_only_for_large_calls(
    rig, monkeypatch, rows, is_tried
):
    only(monkeypatch, "int8-smoothed", "int8-static")
    worker = rig("Smooth", precisions=["int8"])
    worker.send(1600 // rows, batch=rows)
    found = candidates(worker.build())
    assert found["int8-smoothed"]["verdict"] == "pass" and ("int8-static" in found) == is_tried
