"""Small and large calls of one signature may get different engines."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servetune.control import operations
from servetune.store.manifests import Ban, Current
from servetune.tuning.judging import race
from servetune.tuning.served import attempt
from support.rig import candidates, only

BOTH = {"precisions": ["fp32", "int8"], "min_speedup": 1.1}
PAIR = "fp32|int8-dynamic"


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(1, 9), st.floats(1, 9)), min_size=1))
def test_calls_are_divided_at_the_best_size_and_only_if_that_pays(calls):
    sizes, *times = zip(*sorted(calls))
    sizes, ms = np.array(sizes), np.array(times).T

    def total(small, size):
        return np.where(sizes <= size, ms[:, small], ms[:, 1 - small]).sum()

    best = min(total(small, size) for small in (0, 1) for size in range(10))
    if division := race.divide(sizes.tolist(), ms):
        assert total(*division) == pytest.approx(best) and best < ms.sum(0).min()
    else:
        assert best > 0.94 * ms.sum(0).min()


@pytest.fixture
def crossing(monkeypatch):
    """FP32 is the faster for one row, and INT8 for eight. The engines themselves run as ever."""
    costs = {"fp32": lambda rows: 2 * rows, "int8-dynamic": lambda rows: 7}

    def lap(running, turn):
        def ms(route, rows):
            return costs[route.whole[0 if rows == 1 else -1].label](rows)

        rows = [len(inputs[0]) for inputs in running._calls]
        return np.array([[100, *(ms(r.route, n) for r in running.routes)] for n in rows], float)

    def start(running, samples, routes, threads, usual=race.Race.__init__):
        running.routes = routes
        usual(running, samples, routes, threads)

    monkeypatch.setattr(race.Race, "__init__", start)
    monkeypatch.setattr(race.Race, "_round", lap)
    return costs


def tuned_on_both_sizes(rig, **settings):
    worker = rig("Smooth", **BOTH, **settings)
    for rows in (1, 8):
        worker.send(300, batch=rows)
    return worker, worker.build()


@pytest.mark.parametrize("order", [("fp32", "int8-dynamic"), ("int8-dynamic", "fp32")])
def test_each_size_of_call_gets_the_engine_that_won_it(rig, monkeypatch, crossing, order):
    only(monkeypatch, *order)
    worker, status = tuned_on_both_sizes(rig)
    engine = status["engine"]
    assert (engine["label"], engine["precision"]) == (PAIR, "int8")
    assert candidates(status)[PAIR]["rows"] and not engine["routes"][0]["parts"]
    assert worker.check(batch=1, tolerance=1e-5) == engine["id"]
    assert worker.check(batch=8, tolerance=0.5) == engine["id"]
    with pytest.raises(AssertionError):
        worker.check(batch=8, tolerance=1e-5)
    (x,), _ = worker.make_call(batch=1)
    assert worker.check(((1e6 * x,), {})) == "original"

    route, hardware = worker.store.current().serving().routes[0], status["hardware"]
    assert not Current().can_run(route.but(release=f"{route.release}, openvino 1"), hardware)
    worker.order(operations.rollback)
    assert "|" not in worker.status()["engine"]["label"]


def test_an_engine_that_fails_the_gate_gets_no_size(rig, monkeypatch, crossing):
    only(monkeypatch, "fp32", "int8-dynamic")
    _, status = tuned_on_both_sizes(rig, search_time=0, gate={"max_probability_shift": 1e-5})
    assert [*candidates(status)] == ["fp32", "int8-dynamic"] and status["engine"]["label"] == "fp32"


def test_two_engines_must_fit_the_memory_together(rig, monkeypatch, crossing):
    only(monkeypatch, "fp32", "int8-dynamic")
    _, status = tuned_on_both_sizes(rig, engine_memory=1024)
    assert "|" not in status["engine"]["label"]


def test_an_engine_that_is_withdrawn_during_the_build_is_not_paired(rig, monkeypatch, crossing):
    def withdrawing(selection, journal, work, usual=attempt.pair_up):
        route, engine = selection.published, journal.store.current().published
        faulty = {"artifacts": route.artifacts, "faulty": {route.signature.id: route.id}}
        journal.store.ban(Ban(engine=engine, kind="withdrawn", reason="", time=0, **faulty))
        usual(selection, journal, work)

    only(monkeypatch, "fp32", "int8-dynamic")
    monkeypatch.setattr(attempt, "pair_up", withdrawing)
    _, status = tuned_on_both_sizes(rig)
    assert "withdrawn" in candidates(status)[PAIR]["reason"] and status["engine"] is None
