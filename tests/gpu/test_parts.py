"""A root that cannot be exported keeps its own code on a GPU too."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from support.rig import candidates, timed

pytestmark = pytest.mark.gpu


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(8)]
        self.first, self.second = nn.Sequential(*layers[:4]), nn.Sequential(*layers[4:])

    def forward(self, x):
        hidden = self.first(x)
        hidden = self.second(hidden if x[0, 0] > 0 else -hidden)
        return {"values": hidden + 8 * (torch.arange(16, device=x.device) == 0)}  # one outcome


@pytest.mark.parametrize(
    ("backends", "label"),
    [
        (["pytorch", "tensorrt"], "pytorch-fp16"),
        (["inductor"], "inductor-fp16"),
        (["tensorrt"], "fp16"),
    ],
)
def test_engines_answer_for_its_parts_from_graphs(rig, monkeypatch, backends, label):
    def holder():
        torch.manual_seed(0)
        return SimpleNamespace(model=Branching().eval().cuda())

    def call():
        return (torch.rand(4, 16, generator=worker.draw).cuda() - 0.5,), {}

    times = {"pytorch_fp16": 8, "pytorch_fp16+parts": 2, "inductor_fp16+parts": 2, "fp16+parts": 4}
    timed(monkeypatch, original=10, **times)
    monkeypatch.setattr("servetune.tuning.served.parts._saved_ms", lambda *_: 1.0)
    worker = rig(holder, device="cuda", backends=backends, precisions=["fp16"], min_speedup=1.1)
    worker.model, worker.plain = worker.holder.model, holder().model
    status = worker.tune(400, call)
    assert status["engine"]["label"] == f"{label}+parts", candidates(status)
    assert sorted(status["engine"]["routes"][0]["parts"]) == ["model.first", "model.second"]
    assert {worker.check(call(), tolerance=0.05) for _ in range(20)} == {status["engine"]["id"]}
    for part in worker.tuner.states[0].live.loaded._parts:
        assert part.runner.graphs and all(g.captured for g in part.runner.graphs.values())
