"""Of a batch that is a close call, the original answers only the close rows."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from servetune.accuracy.rules import Rule
from servetune.model.decisions import Decisions
from servetune.store.manifests import Outputs
from servetune.tuning.original.module import Original
from support import traps
from support.rig import only

ROWS = 6
LAX = {"min_agreement": 0.9, "max_accuracy_loss": 5, "max_probability_shift": 0.5}
LAX["outputs"] = {"logits": "scores"}


def tuned(rig, monkeypatch, kind):
    def holder():
        torch.manual_seed(0)
        return SimpleNamespace(model=kind().eval())

    only(monkeypatch, "int8-dynamic")
    worker = rig(holder, precisions=["int8"], close_calls=0.03, gate=LAX)
    worker.model, worker.plain = worker.holder.model, holder().model
    worker.tune(300, lambda: ((batch(worker),), {}))
    return worker


def batch(worker):
    return torch.randn(ROWS, 64, generator=worker.draw).clamp(-4, 4)


def on_the_border(worker, rows, peak=0.0):
    """A batch whose given rows are ties, and whose others are clear."""
    x = batch(worker) / 2
    with torch.no_grad():
        slope = (16 * worker.plain.classifier.weight @ worker.plain.body.weight)[0]
        wanted = torch.full((ROWS,), 3.0).index_fill(0, torch.tensor(rows), 0)
        for _ in range(60):  # where the rows are mixed, each step moves the others too
            x[0, 0] = peak
            lead = worker.plain(x)["logits"].diff()[:, 0] / -2
            x = x + 0.3 * (wanted - lead)[:, None] * slope / slope.square().sum()
    return x


def sizes_given_to_the_original(worker, monkeypatch):
    sizes, usual = [], torch.nn.functional.linear

    def linear(x, weight, bias=None):
        if weight is worker.model.body.weight:
            sizes.append(len(x))
        return usual(x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    return sizes


@pytest.mark.parametrize("gradients", [False, True])
def test_close_rows_get_the_originals_answer_and_the_rest_the_engines(rig, monkeypatch, gradients):
    worker = tuned(rig, monkeypatch, traps.Smooth)
    x, state = on_the_border(worker, [1, 4]), worker.tuner.states[0]
    (engines,), expected = state.live.loaded([x]), worker.plain(x)["logits"]
    sizes = sizes_given_to_the_original(worker, monkeypatch)
    with torch.set_grad_enabled(gradients):
        found = worker.model(x)["logits"]
    assert sizes == [2] and worker.answered_by == state.live.engine
    assert found[[0, 2, 3, 5]].equal(engines[[0, 2, 3, 5]])
    torch.testing.assert_close(found[[1, 4]], expected[[1, 4]], atol=1e-4, rtol=0)
    assert not torch.allclose(engines[[1, 4]], expected[[1, 4]], atol=1e-4, rtol=0)
    if gradients:
        (ours,) = torch.autograd.grad(found[:, 0].sum(), worker.model.body.weight)
        (theirs,) = torch.autograd.grad(expected[:, 0].sum(), worker.plain.body.weight)
        torch.testing.assert_close(ours, theirs)
    worker.step()
    assert worker.status()["close_calls"] == 1 and not worker.tuner.board.faults.counts


class MixesALittle(traps.Smooth):
    """By less than two runs may differ in rounding, but near the engine's own error."""

    def forward(self, x):
        logits = super().forward(x)["logits"]
        return {"logits": 1000 + logits + 0.05 * logits.mean(0)}


class MixesRareBatches(traps.Smooth):
    def forward(self, x):
        shift = 10 * (x[:, 0].max() - 4.2).relu() * torch.tensor([1.0, -1.0])
        return {"logits": super().forward(x)["logits"] + shift}


def doubled(x):
    return 2 * x


class CallsCompiledCode(traps.Smooth):
    double = staticmethod(torch.compile(doubled, backend="eager"))

    def forward(self, x):
        return super().forward(self.double(x) / 2)


def is_answered_whole(worker, monkeypatch, x):
    sizes = sizes_given_to_the_original(worker, monkeypatch)
    assert worker.check(((x,), {}), tolerance=0) == "original"
    assert worker.tuner.states[0].fallbacks["close call"] == 1
    return sizes


@pytest.mark.parametrize("kind", [traps.MixesRows, MixesALittle, CallsCompiledCode])
def test_the_whole_call_goes_if_rows_are_mixed_or_would_be_compiled_for(rig, monkeypatch, kind):
    worker = tuned(rig, monkeypatch, kind)
    assert is_answered_whole(worker, monkeypatch, on_the_border(worker, [2])) == [ROWS]


def test_the_whole_call_goes_if_a_new_size_stalls_the_original(rig, monkeypatch):
    seen, usual = set(), Original.as_served

    def as_served(self, inputs):
        seen.add(len(inputs[0]))
        usual(self, inputs)

    monkeypatch.setattr(Original, "as_served", as_served)
    clock = SimpleNamespace(thread_time=lambda: 30 * len(seen))
    monkeypatch.setattr("servetune.tuning.original.rows_apart.time", clock)
    worker = tuned(rig, monkeypatch, traps.Smooth)
    assert is_answered_whole(worker, monkeypatch, on_the_border(worker, [2])) == [ROWS]


def test_the_whole_call_goes_if_all_its_rows_are_close(rig, monkeypatch):
    worker = tuned(rig, monkeypatch, traps.Smooth)
    assert is_answered_whole(worker, monkeypatch, on_the_border(worker, [*range(ROWS)])) == [ROWS]


def test_the_whole_call_goes_if_its_rows_are_mixed_as_no_samples_were(rig, monkeypatch):
    worker = tuned(rig, monkeypatch, MixesRareBatches)
    x = on_the_border(worker, [2], peak=4.6)
    assert is_answered_whole(worker, monkeypatch, x) == [1, ROWS]


def test_a_fault_with_the_close_rows_ends_in_the_originals_answer(rig, monkeypatch):
    worker = tuned(rig, monkeypatch, traps.Smooth)
    x, state = on_the_border(worker, [3]), worker.tuner.states[0]
    monkeypatch.setattr(state, "replay", lambda _: 1 / 0)
    assert worker.check(((x,), {}), tolerance=0) == "original"
    assert worker.tuner.board.faults.counts == {"answering close rows": 1}
    assert not state.engine_errors


@given(
    st.sampled_from([(5,), (5, 1), (5, 3), (5, 30), (5, 4), (5, 4, 3), (5, 3, 2, 2)]),
    st.sampled_from(["scores", "labels"]),
    st.integers(0, 99),
)
def test_the_close_rows_are_those_that_are_close_alone(shape, kind, seed):
    draw = np.random.default_rng(seed)
    masked = shape[1:2] == (4,)
    rule = Rule(name="y", kind=kind, masked=masked, axis=1 if len(shape) == 4 else -1)
    outputs = Outputs(structure="", dtypes=("float32",), rules=(rule,), batched=True, mask=0)
    decisions = Decisions(outputs, {"y": 0.3, "y as labels": 0.1})
    scores = torch.from_numpy(draw.normal(size=shape))
    mask = torch.from_numpy(np.arange(4) < draw.integers(1, 5, (5, 1)))
    alone = (decisions.read([mask[row, None], scores[row, None]]) for row in range(5))
    close = [row for row, seen in enumerate(alone) if seen.clearance < 1]
    assert decisions.close_rows([mask, scores]) == close
