"""A network as people hold it: compiled in place, in another dtype, or under their own pooling."""

import copy

import torch
from torch import nn

from servetune.errors import Untunable
from servetune.tuning.served.source import ModuleSource
from support import zoo


def test_a_module_compiled_in_place_is_served_and_falls_back_compiled(tuned, monkeypatch):
    runs, make = [], zoo.make

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    def compiled(*arguments):
        module = make(*arguments)
        module.compile(backend=backend)
        return module

    monkeypatch.setattr(zoo, "make", compiled)
    worker = tuned()
    worker.plain = make("Text")
    runs.clear()
    assert worker.check(length=12) == worker.status()["engine"]["id"] and not runs
    assert worker.check(length=300) == "original" and runs
    assert "forward" not in vars(copy.deepcopy(worker.model))
    worker.tuner.interceptors[0].remove()
    runs.clear()
    assert worker.check(length=300) == "original" and runs
    torch.compiler.reset()


class Pools(zoo.Text):
    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128))
        self.last = nn.Linear(128, 128)

    def forward(self, ids, mask):
        pooled = (self.wide(self.embedding(ids)) * mask[..., None]).sum(1) / mask.sum(1)[:, None]
        return pooled, self.last(pooled), pooled + pooled @ self.last.weight.T


def test_a_pooled_hidden_state_is_an_embedding_unless_a_weight_follows(rig, monkeypatch):
    kinds = []

    def look(source, form):
        kinds.extend(rule.kind for rule in source._samples.outputs.rules)
        raise Untunable("The test has seen enough.", "None is needed.")

    monkeypatch.setattr(zoo, "Pools", Pools, raising=False)
    monkeypatch.setattr(ModuleSource, "proved", look)
    worker = rig("Pools", min_samples=40)
    worker.send(60)
    worker.build()
    assert kinds == ["embedding", "unclear", "unclear"]


class Doubles(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(2, 2, 1).double()

    def forward(self, x):
        return self.layer(x)

    @staticmethod
    def call(draw):
        return (torch.randn(1, 2, 4, generator=draw).double(),), {}


def test_a_refusal_names_the_dtype_that_has_no_kernel(rig, monkeypatch):
    monkeypatch.setattr(zoo, "Doubles", Doubles, raising=False)
    worker = rig("Doubles", min_samples=40, modules="model")
    worker.send(60)
    (refusal,) = worker.build()["refusals"]
    assert "float64" in refusal["what"] and ".float()" in refusal["remedy"]
