"""Batches whose rows differ in length are run in parts, where that is proved harmless."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from servetune.traffic.splitting import split_rows
from support.rig import candidates, only, timed


@given(st.lists(st.integers(1, 40), min_size=1, max_size=7), st.integers(1, 60))
def test_the_groups_hold_every_row_once_and_no_split_is_cheaper(lengths, run_cost):
    def cost(groups):
        return sum(run_cost + len(group) * max(group) for group in groups)

    groups, ordered = split_rows(np.array(lengths), run_cost), sorted(lengths)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    places = range(1, len(lengths))
    cuts = (cut for count in range(len(lengths)) for cut in itertools.combinations(places, count))
    least = min(cost(np.split(ordered, cut)) for cut in cuts)
    assert cost([np.array(lengths)[group] for group in groups]) == least


def uneven(worker):
    def make():
        rows = [worker.make_call(length=n, pad_to=40) for n in (40, 9, 21, 10, 8, 22)]
        args, kwargs = zip(*rows)
        stacked = {name: torch.cat([row[name] for row in kwargs]) for name in kwargs[0]}
        return tuple(map(torch.cat, zip(*args))), stacked

    return make


def runs(worker, call, **options):
    """The shape of each run of the engine, for a call that must get the original's answer."""
    runner, shapes = worker.tuner.states[0].live.loaded.runner, []
    run = runner.run
    runner.run = lambda inputs, *more: (shapes.append(tuple(inputs[0].shape)), run(inputs, *more))[
        1
    ]
    assert worker.check(call, **options) != "original"
    runner.run = run
    return sorted(shapes)


@pytest.fixture
def cheap_runs(monkeypatch):
    """Else the machine's speed would decide how a batch is split."""
    monkeypatch.setattr("servetune.tuning.served.maker.run_cost", lambda *_: 8)


@pytest.mark.parametrize("model", ["LastToken", "ModernBert"])
def test_a_batch_is_run_in_parts_and_its_rows_come_back_in_order(
    rig, cheap_runs, monkeypatch, model
):
    timed(monkeypatch, original=10, **{"fp32+split": 5, "fp32+fused+split": 9})
    worker = rig(model)
    assert worker.tune(60, uneven(worker))["engine"]["label"] == "fp32+split"
    assert runs(worker, uneven(worker)()) == [(1, 40), (2, 22), (3, 10)]
    assert runs(worker, worker.make_call(length=30, batch=4)) == [(4, 30)]


def test_padding_unlike_the_proofs_is_not_cut_from_a_part(rig, cheap_runs):
    worker = rig("LastToken")
    worker.tune(60, uneven(worker))
    (ids, mask), _ = uneven(worker)()
    ids[1, 30] = 7  # which this model reads, whatever the mask says
    assert runs(worker, ((ids, mask), {})) == [(1, 40), (2, 22), (3, 40)]
    assert runs(worker, ((ids.flip(1), mask.flip(1)), {})) == [(6, 40)]


@pytest.mark.parametrize("model", ["LengthMatters", "LongCallsDiffer", "RowsMatter", "Tagger"])
def test_a_batch_stays_whole_where_an_output_would_change(rig, model):
    worker = rig(model)
    assert worker.tune(60, uneven(worker))["engine"]["label"] == "fp32"
    assert runs(worker, uneven(worker)()) == [(6, 40)]


def test_an_engine_that_runs_row_by_row_gets_no_cut_from_the_proof_of_a_split(rig, monkeypatch):
    only(monkeypatch, "int8-dynamic")
    worker = rig("LastToken", precisions=["int8"], search_time=0)
    worker.send(600)
    worker.send(8, uneven(worker))
    monkeypatch.setattr("servetune.tuning.shapes.padding_proofs._SURVEYED", 1000)
    monkeypatch.setattr("servetune.tuning.shapes.padding_proofs._WORTH_CUTTING", 0.01)
    assert [*candidates(worker.build())] == ["int8-dynamic"]


def test_outputs_for_each_position_are_joined_where_padding_is_declared_unused(rig, cheap_runs):
    worker = rig("Tagger", padding_unused=True)
    assert worker.tune(60, uneven(worker))["engine"]["label"] == "fp32+split"
    (ids, mask), _ = uneven(worker)()
    found, expected = worker.call(ids, mask)["logits"], worker.plain(ids, mask)["logits"]
    assert worker.answered_by != "original" and not found[1, 10:].any()
    torch.testing.assert_close(found[mask.bool()], expected[mask.bool()], atol=1e-3, rtol=1e-3)


def test_a_quantized_engine_measures_its_cost_and_guards_every_part(rig, monkeypatch):
    def stopwatch(route, inputs):
        route(inputs)
        return 8 + int(inputs[1].sum())

    monkeypatch.setattr("servetune.tuning.shapes.run_cost.stopwatch", stopwatch)
    only(monkeypatch, "int8-static")
    worker = rig(
        "Text",
        precisions=["int8"],
        gate={"outputs": {"logits": "embedding"}, "min_neighbours": 0.5},
    )
    assert worker.tune(300, uneven(worker))["engine"]["label"].endswith("+split")
    loaded = worker.tuner.states[0].live.loaded
    assert loaded.route.run_cost == 8 and loaded.measures_saturation
    inputs, _ = uneven(worker)()
    loaded.meter = (seen := []).append
    loaded(inputs)
    for rows in ([0], [2, 5], [1, 3, 4]):
        loaded([tensor[rows] for tensor in inputs])
    assert (seen[0] == np.max(seen[1:], axis=0)).all()
