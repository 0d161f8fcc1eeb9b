"""An engine takes the traffic that it was built from, or the status says how much and why."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from servetune.traffic.layout import find_layout
from servetune.tuning.shapes.positions import find_positions
from servetune.tuning.shapes.resize import tiled
from support import zoo


@pytest.fixture
def tuned_on(rig, monkeypatch):
    """A worker whose module has been tuned on calls of the sizes 3 to 12, and its status."""

    def tune(kind):
        monkeypatch.setattr(zoo, kind.__name__, kind, raising=False)
        worker = rig(kind.__name__, min_samples=60, max_profiles=1)
        sizes = itertools.cycle(range(3, 13))
        return worker, worker.tune(100, lambda: worker.make_call(size=next(sizes)))

    return tune


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 6, 2)

    def forward(self, frames, state):
        return self.rnn(frames, state)

    @staticmethod
    def call(draw, size, rows=1):
        shapes = (size, rows, 4), (2, rows, 6)
        return tuple(torch.randn(shape, generator=draw) for shape in shapes), {}


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 6)

    def forward(self, x, lengths):
        return self.rnn(pack_padded_sequence(x, lengths, batch_first=True))[1][0][0]

    @staticmethod
    def call(draw, size, rows=2):
        lengths = torch.tensor([size, *[size // 2 + 2] * (rows - 1)]).clamp(max=size)
        return (torch.randn(rows, size, 4, generator=draw), lengths), {}


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(50, 4)

    def forward(self, ids, offsets):
        return self.bag(ids, offsets)

    @staticmethod
    def call(draw, size):
        ids = torch.randint(50, (3 * size,), generator=draw)
        return (ids, torch.arange(0, 3 * size, 5)), {}


class Checksummed(nn.Module):
    """No call that is cut or repeated is valid."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 4)

    def forward(self, x, sums):
        return x * self.table(-(sums != x.shape[0] * 1000).long())

    @staticmethod
    def call(draw, size):
        return (torch.randn(size, 4, generator=draw), torch.tensor([size * 1000])), {}


@pytest.mark.parametrize("kind", [TimeFirst, Packed, Bags, Checksummed])
def test_every_recorded_size_is_taken(tuned_on, kind):
    worker, status = tuned_on(kind)
    assert status["engine"]["coverage"] == 1 and "built from" not in status["why"]
    assert {worker.check(size=size) for size in range(3, 13)} == {status["engine"]["id"]}
    if kind is TimeFirst:  # its batch is the second axis, and was always 1
        assert worker.check(size=7, rows=5) == status["engine"]["id"]


class TwoPaths(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 6)

    def forward(self, x):
        return self.layer(x).sum(1) * (-1 if x.shape[1] > 9 else 1)

    @staticmethod
    def call(draw, size):
        return (torch.randn(1, size, 4, generator=draw),), {}


def test_the_status_says_how_much_is_taken_and_why(tuned_on):
    worker, status = tuned_on(TwoPaths)
    assert status["engine"]["coverage"] == pytest.approx(0.7, abs=0.02)
    assert "% of the calls of model(x) that it was built from" in status["why"]
    assert "sizes 1 to 9 on axis 1 of x. Bring inputs to a few sizes" in status["why"]
    assert [worker.check(size=size) for size in (9, 10)] == [status["engine"]["id"], "original"]


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        (lambda n: [0, 2, n - 2], [0, 1, 2, 3, 4]),
        (lambda n: [0, 2, n], [0, 1, 2, 3, 5]),
        (lambda n: [n, 4, 2], [5, 5, 4, 4, 2]),
        (lambda n: [2, n - 1, 0], [2, 4, 0, 2, 4]),
        (lambda n: [2, 99, 0], [2, 99, 0, 2, 99]),
    ],
    ids=["offsets", "with the last", "sorted lengths", "indices", "ids"],
)
def test_places_along_an_axis_stay_valid_in_a_resized_call(places, expected):
    calls = [[torch.zeros(n), torch.tensor(places(n))] for n in (8, 9, 12)]
    layout = find_layout(["x", "places"], [tuple(t.shape for t in call) for call in calls])
    made = tiled(calls[0], ((5,), (5,)))[1]
    for positions in find_positions(calls, layout):
        made = positions.fitted(made, (5,))
    assert made.tolist() == expected
