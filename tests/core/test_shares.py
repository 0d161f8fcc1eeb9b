"""Who gets a share: of the sample, of the budget for close calls, and of a noisy race."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servetune.serving.close_calls import CloseCalls
from servetune.serving.stopwatch import Lap, Stopwatch, stages
from servetune.traffic.rarity import Rarity
from servetune.traffic.reservoir import Entry, least_chance, priority, select
from servetune.tuning.judging.choice import Entrant, Terms, objection
from servetune.tuning.judging.race import estimates

seeds = st.integers(0, 10**6)


def test_a_boosted_sample_keeps_the_rarest_and_its_typical_part_is_fair():
    draw, rarity, entries = random.Random(0), Rarity(0.25), []
    for index in range(100_000):
        kind = "once" if index == 50_000 else "rare" if draw.random() < 0.01 else "usual"
        boost = round(math.log(rarity.weigh([kind])), 2)
        rank = round(priority(0, draw.random()) + boost, 3)
        entries.append(Entry(f"{kind}{index}", "1x1", 1, 1, 1, 0.0, rank, boost))
    kept, _ = select(entries, max_rows=4000, max_bytes=10**9, oldest=0)
    assert [Entry.parse(entry.name) for entry in kept] == kept
    least = least_chance(kept)
    typical = [entry for entry in kept if entry.chance >= least]

    def share(found):
        return sum(entry.digest.startswith("rare") for entry in found) / len(found)

    assert any(entry.digest.startswith("once") for entry in kept)
    assert share(kept) > 0.07 and 0.006 < share(typical) < 0.014


@given(seeds, st.sampled_from([0.001, 0.03, 0.2]), st.floats(0.01, 50))
def test_close_calls_stay_within_their_share_and_are_the_closest(seed, share, spread):
    clearances = np.random.default_rng(seed).uniform(0, spread, 1500)
    budget = CloseCalls(share)
    taken = np.array([budget.takes(one) for one in clearances])
    assert (taken.cumsum() <= share * np.maximum(np.arange(1, 1501), 100) + 1e-9).all()
    assert not taken[clearances >= 1].any()
    closest = (clearances < min(1, spread * share / 3))[500:]
    assert share < 0.03 or closest.sum() < 10 or taken[500:][closest].mean() >= 0.7


def test_the_rest_of_the_handler_is_in_units_of_the_originals_time(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([0.0, 5.0]).__next__)
    stopwatch = Stopwatch()
    with stopwatch.timing() as laps:
        laps += [Lap("model", 1, 0.5, 4.0), Lap("model", 2, 0.5, 12.0)]
    assert stopwatch.rest() == {"model": 0.5}
    assert stopwatch.latest == (1, 1, 3)
    summary = stopwatch.summary()
    assert (summary.before_ms, summary.after_ms, summary.module_share) == (12000, 5000, 0.2)


@given(st.lists(st.tuples(st.floats(0, 10), st.floats(0, 10)), min_size=1))
def test_the_stages_add_up_to_the_request_however_its_calls_overlap(calls):
    found = stages([Lap("model", start, seconds, 1) for start, seconds in calls], 0, 10)
    assert min(found) >= 0 and sum(found) == pytest.approx(10)


def raced(seed, *milliseconds):
    """On a machine that delays one run in two, by up to twice its time."""
    draw, shape = np.random.default_rng(seed), (10, 16, len(milliseconds))
    delays = draw.uniform(0, 2, shape) * (draw.random(shape) < 0.5)
    return estimates(np.array(milliseconds) * (1 + delays))


@given(seeds)
def test_noise_does_not_trade_accuracy_for_a_few_percent(seed):
    original, exact, rough, quick = raced(seed, 10, 2, 1.92, 1)
    holder, terms = Entrant("int8-smoothed", exact, 0.05), Terms(1.1, 0, True)
    original = Entrant("the original", original)
    assert "more accurate" in objection(Entrant("int8", rough, 0.1), holder, original, terms)
    assert objection(Entrant("int8", quick, 0.1), holder, original, terms) is None
