"""Calls that are padded up to fixed shapes, with real ONNX Runtime sessions behind them."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from library import toys
from servetune.backends import SATURATION
from servetune.backends.runner import Declined
from servetune.backends.wrapping import open_runner
from servetune.traffic.drift import NOT_FINITE, OUTSIDE_RANGE
from servetune.traffic.layout import Layout
from servetune.traffic.padding import Padding
from servetune.versions import zip_equal

DIMS = ("batch", "length")
PADDING = Padding(
    layout=Layout(inputs={"x": DIMS, "mask": DIMS}),
    axes=DIMS,
    buckets=((1, 4), (2, 8), (5, 12)),
    outputs=(DIMS, ("batch", 1)),
    mask=1,
)
LIMITS = [(1.0, 9.0), (0.0, 1.0)]


def test_a_worker_pads_calls_up_to_their_buckets(tuned, monkeypatch):
    worker, seen, run = tuned(), [], onnxruntime.InferenceSession.run
    (route,) = worker.store.current().serving().routes
    layout = route.envelope.layout
    padding = Padding(
        layout=layout,
        axes=layout.axes,
        buckets=((1, 16), (1, 32), (8, 48)),
        outputs=(("batch", 3),),
        mask=route.outputs.mask,
    )
    route = route.but(cut=None, padding=padding, trailing_padding=True)
    hardware = worker.tuner.target.hardware
    engine = worker.store.change(lambda now: now.publishing(route, time.time(), [], hardware))
    worker.step()

    def watched(session, names, feed):
        (shape,) = {array.shape for array in feed.values()}
        seen.append(shape)
        return run(session, names, feed)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    for batch, length in [(1, 9), (1, 16), (1, 17), (3, 40), (2, 5), (8, 48), (1, 3)]:
        assert worker.check(batch=batch, length=length) == engine.published
    assert worker.check(batch=4, pad_to=33) == engine.published
    assert seen == [(1, 16), (1, 16), (1, 32), (8, 48), (8, 48), (8, 48), (1, 16), (8, 48)]

    assert worker.check(length=49) == engine.published
    assert seen[-1] == (1, 49), "a call that no bucket holds runs as it is"
    (ids, mask), _ = worker.make_call(length=9, pad_to=13)
    assert worker.check(((ids.flip(1), mask.flip(1)), {})) == "original"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Gives the logarithm of x, its mean under the mask, and the sum of all that it was given."""
    nodes = [
        toys.node("Log", "x", "each"),
        toys.node("Mul", "x mask", "real"),
        toys.node("ReduceSum", "real last", "sum"),
        toys.node("ReduceSum", "mask last", "count"),
        toys.node("Div", "sum count", "mean"),
        toys.node("ReduceSum", "x", SATURATION),
    ]
    shapes = {"each": DIMS, "mean": ("batch", 1), SATURATION: (1, 1)}
    return toys.save(
        tmp_path_factory.mktemp("padded") / "model.onnx",
        nodes,
        dict.fromkeys(("x", "mask"), (toys.FLOAT, DIMS)),
        {name: (toys.FLOAT, shape) for name, shape in shapes.items()},
        {"last": np.array([1])},
    )


def make_call(rows, length, seed=0):
    """The values are whole, so that sums are exact, and their strides are not the usual ones."""
    draw = torch.Generator().manual_seed(seed)
    x = torch.randint(1, 10, (length, rows), generator=draw).float().T
    lengths = torch.randint(1, length + 1, (rows, 1), generator=draw)
    return [x, (torch.arange(length) < lengths).float()]


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 13), st.integers(0, 99)), min_size=1))
def test_padded_calls_from_many_threads_leave_no_trace_in_each_other(model, drawn):
    runner = open_runner("onnxruntime", model, threads=1, limits=LIMITS, padding=PADDING)
    calls = [make_call(*one) for one in drawn]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(runner.run, calls))
    for (x, mask), (each, mean, total) in zip_equal(calls, answers):
        torch.testing.assert_close(each, x.log())
        torch.testing.assert_close(mean, (x * mask).sum(1, True) / mask.sum(1, True))
        assert each.is_contiguous() and each.untyped_storage().nbytes() == each.nbytes
        rooms = [a * b for a, b in PADDING.buckets if len(x) <= a and x.shape[1] <= b]
        added = min(rooms, default=x.numel()) - x.numel()
        assert total.item() == x.sum() + added, "the padding is ones, the least that is allowed"


@pytest.mark.parametrize("value", [0.0, 10.0, float("nan")])
def test_padding_hides_no_value_from_the_guards(model, value):
    runner = open_runner("onnxruntime", model, limits=LIMITS, padding=PADDING)
    x, mask = make_call(2, 5)
    x[-1, -1] = value
    with pytest.raises(Declined, match=OUTSIDE_RANGE):
        runner.run([x, mask])


def test_outputs_must_be_finite_in_the_padding_too_as_on_a_gpu(model):
    runner = open_runner("onnxruntime", model, limits=[(0, 9), (0, 1)], padding=PADDING)
    assert runner.run(make_call(2, 8), then=lambda outputs: outputs[0].shape) == (2, 8)
    with pytest.raises(Declined, match=NOT_FINITE):
        runner.run(make_call(2, 7))
