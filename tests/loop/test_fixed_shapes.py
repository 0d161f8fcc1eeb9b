"""The fixed shapes that the builder chooses for TensorRT-RTX, with a CPU's engines behind them."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from servetune.backends.onnxruntime.backend import OnnxRuntime
from servetune.errors import Refusal
from servetune.traffic.drift import OUTSIDE_PROFILES
from servetune.traffic.layout import Layout
from servetune.traffic.rows import has_trailing_padding
from servetune.tuning.original.module import Original
from servetune.tuning.served.maker import ServedMaker
from servetune.tuning.shapes import buckets
from servetune.tuning.shapes.proved import ProvedShapes
from servetune.tuning.shapes.resize import resized
from servetune.versions import zip_equal
from support import zoo
from support.rig import candidates


@pytest.fixture
def tried(monkeypatch):
    """Each candidate's fixed shapes. An engine's time is set by the size of the call."""
    found, make = {}, ServedMaker.make
    refusal = Refusal("backend", "It is given only fixed shapes", "install tensorrt")

    def noting(maker, recipe, label, padding):
        found[label] = padding
        return make(maker, recipe, label, padding)

    def stopwatch(run, call):
        return 1 + call[0].numel() / 8 if hasattr(run, "route") else 100

    monkeypatch.setattr(OnnxRuntime, "needs_profiles", True)
    monkeypatch.setattr(OnnxRuntime, "refuses_ranges", lambda _: refusal)
    monkeypatch.setattr(ServedMaker, "make", noting)
    monkeypatch.setattr(buckets, "stopwatch", stopwatch)
    monkeypatch.setattr(buckets, "_SECONDS", 0)
    return found


def test_a_few_shapes_hold_every_call_and_more_follow(rig, tried, monkeypatch):
    monkeypatch.setattr(buckets, "_FIRST_PLANS", 1)
    status = rig("Text").tune(400)
    assert {report["verdict"] for report in candidates(status).values()} == {"pass"}
    assert tried["fp32"].buckets == ((1, 32), (8, 64))
    assert tried["fp32+pad"].buckets[-4:] == ((1, 16), (1, 24), (1, 32), (8, 64))


def test_lengths_that_cannot_be_padded_or_held(rig, tried, monkeypatch):
    monkeypatch.setattr(buckets, "MOST_PLANS", 5)
    picky = rig("LengthMatters", min_speedup=2)
    picky.send()
    assert "install tensorrt, or bring inputs to a few sizes" in picky.build()["why"] and not tried

    worker = rig("LengthMatters", engine_memory="2KB")
    worker.send(240, length=20)
    worker.tune()
    assert {label: padding.buckets for label, padding in tried.items()} == {"fp32": ((1, 20),)}
    (attempt,) = worker.store.ledger().attempts.values()
    assert 0.3 < attempt.traffic.misses[OUTSIDE_PROFILES] < 0.9  # or steady traffic would be drift


def test_no_shape_is_one_that_the_original_cannot_run(rig, tried, monkeypatch):
    """The fault: memory for 100 tokens, where no call has more than 80."""
    answer = ProvedShapes.answer
    monkeypatch.setattr(
        ProvedShapes,
        "answer",
        lambda r, x, needed=False: None if x[0].numel() > 100 else answer(r, x, needed),
    )
    monkeypatch.setattr(buckets, "_FIRST_PLANS", 1)
    worker = rig("Text")
    shapes = itertools.cycle([(2, 16), (2, 16), (2, 40), (5, 16)])
    worker.tune(make=lambda: worker.make_call(**dict(zip_equal(("batch", "length"), next(shapes)))))
    assert all(math.prod(bucket) <= 100 for padding in tried.values() for bucket in padding.buckets)
    assert tried["fp32+pad"].buckets == ((2, 16), (2, 40), (5, 16))


def test_an_original_that_rejects_blank_rows_is_not_padded(rig, tried, monkeypatch):
    call = Original.__call__
    monkeypatch.setattr(Original, "__call__", lambda o, x: call(o, x) if x[0].all() else 1 / 0)
    rig("Classifier").tune()
    assert (tried["fp32"].axes, tried["fp32"].buckets) == ((), ((1,),))


@given(st.dictionaries(st.integers(1, 999), st.floats(0.1, 99), min_size=1), st.integers(1, 2000))
def test_a_larger_call_is_never_thought_cheaper(points, size):
    line = buckets.interpolation(points)
    assert 0 < line(size) < line(size + 1)
    assert all(line(x) >= y for x, y in points.items())


def test_a_call_that_is_made_longer_has_its_padding_at_the_end():
    """Else the guard on masks turns it away, and no corner or fixed shape is really tried."""
    draw = torch.Generator().manual_seed(0)
    sources = [zoo.tokens(draw, length=length, batch=2, pad_to=12) for length in (5, 7, 12)]
    layout = Layout(inputs=dict.fromkeys(("ids", "mask"), ("batch", "sequence")))
    ids, mask = resized(sources, layout, (6, 40), 1)
    assert (
        has_trailing_padding(mask.numpy()) and mask.all(1).any() and ids.bool().equal(mask.bool())
    )
