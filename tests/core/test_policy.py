"""When a build is ordered, and when it is not."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servetune.policy import Drift, Order, Snapshot, Traffic, Wait, decide
from servetune.settings import Settings
from servetune.store.manifests import Ban, Current
from servetune.store.records import Attempt, Ledger
from servetune.traffic.reservoir import Entry

SETTINGS = Settings(min_samples=10, cooldown=100)


def decision(now=1000.0, *, rows=10, recorded=900.0, attempt=None, drift=None, **current):
    entries = [Entry(str(n), "1x4", 1, 1, 1, recorded, 0.0) for n in range(rows)]
    ledger = Ledger(attempts={"s": attempt} if attempt else {})
    return decide(
        Snapshot(now, [Traffic("s", entries, drift)], Current(**current), ledger), SETTINGS
    )


def test_the_first_build_waits_for_enough_distinct_rows():
    assert "9 of 10" in decision(rows=9).why
    assert decision().trigger == "enough samples"


@given(st.floats(1000, 1e9), st.integers(0, 50))
def test_a_refusal_stands_while_traffic_is_steady(now, rows):
    refused = Attempt(time=500, outcome="refused", reason="Too slow.", setbacks=1)
    assert decision(now, rows=rows, attempt=refused) == Wait("Not tuned: Too slow.")


@pytest.mark.parametrize(("setbacks", "pause"), [(0, 100), (1, 200), (3, 800), (99, 86400)])
def test_drift_waits_for_a_cool_down_that_doubles_after_each_refusal(setbacks, pause):
    state = {
        "attempt": Attempt(time=500, outcome="refused", setbacks=setbacks),
        "drift": Drift("the shape mix moved", 510),
        "recorded": 520,
    }
    assert "next build" in decision(499 + pause, **state).why
    assert decision(501 + pause, **state).trigger == "the shape mix moved"


def test_only_an_operator_overrules_a_pin_or_a_final_refusal():
    final = Attempt(outcome="refused", reason="It has state.", final=True)
    for state in ({"pin": "original"}, {"attempt": final, "drift": Drift("moved", 1)}):
        assert isinstance(decision(**state), Wait)
        assert decision(rebuilds=1, **state).trigger == "operator"


def test_a_rollback_stands_and_a_withdrawal_is_rebuilt_from_new_rows_alone():
    def after(kind, recorded):
        ban = Ban(engine="e", kind=kind, reason="Why.", time=800)
        return decision(attempt=Attempt(outcome="published"), bans=(ban,), recorded=recorded)

    assert isinstance(after("rollback", 900), Wait) and isinstance(after("withdrawn", 700), Wait)
    order = after("withdrawn", 900)
    assert isinstance(order, Order) and order.tasks[0].only_since
