"""A root that cannot be exported keeps its own code, with engines in place of its parts."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from servetune.model.parts import OTHER_RESULT, WROTE
from servetune.traffic.drift import OUTSIDE_RANGE
from servetune.tuning.served import parts
from support.rig import candidates, only, timed


def block(inputs, outputs, width=1024):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


class Signed(nn.Module):
    sign = 1

    def forward(self, x):
        return self.sign * x


class Router(nn.Module):
    """Its first value chooses rare paths, which tuning never sees."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([block(16, 256).append(Signed())])
        self.classifier, self.alarms = nn.Linear(256, 3), 0

    def forward(self, x):
        first, (stage,) = float(x[0, 0]), self.stages
        stage[-1].sign = -1 if first == 1.25 else 1
        if first == 1.5:
            self.alarms += 1
        try:
            logits = 20 * self.classifier(stage(x))
        except BaseException:  # noqa: BLE001
            logits = torch.zeros(len(x), 3)
        stage[-1].sign = 1
        return {"odd": logits} if first == 1.75 else {"logits": logits if first > 0 else -logits}


class Finder(nn.Module):
    """Scores twelve places, and lists the good ones by their scores."""

    def __init__(self):
        super().__init__()
        self.backbone = block(16, 12)

    def forward(self, images):
        (raw,) = self.backbone(torch.stack(images))
        scores, places = (8 * raw).sigmoid().sort(descending=True)
        count = int((scores > 0.3).sum())
        boxes = (100 * places + raw[places])[:count, None] + torch.tensor([0, 0, 50, 50])
        return [{"boxes": boxes, "labels": places[:count] % 2, "scores": scores[:count]}]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = block(16, 3)

    def forward(self, x):
        return 20 * self.mlp(x)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = block(16, 16, 32)

    def forward(self, x):
        return self.mlp(x) if x[0, 0] > 0 else -self.mlp(x)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Branching() for _ in range(3)))
        self.last = nn.Linear(16, 3)

    def forward(self, x):
        return 20 * self.last(self.blocks(x))


class InNumPy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = block(16, 3, 2**14)

    def forward(self, rows):
        return {"logits": 20 * self.mlp(torch.from_numpy(rows.astype(np.float32))).numpy()}


def start(rig, kind, **settings):
    def holder():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = kind().eval()
        for layer in model.modules():
            if isinstance(layer, Signed):
                layer.sign = 1
        return SimpleNamespace(model=model)

    worker = rig(holder, **settings)
    worker.model, worker.plain = worker.holder.model, holder().model
    return worker


def row(worker, first=None, scale=1):
    x = scale * torch.randn(1, 16, generator=worker.draw)
    x[0, 0] = x[0, 0] if first is None else first
    return (x,), {}


def test_parts_serve_and_whatever_they_were_not_proved_for_goes_to_the_original(rig):
    worker = start(rig, Router)
    status = worker.tune(make=lambda: row(worker))
    engine, (state,) = status["engine"], worker.tuner.states
    assert engine["label"] == "fp32+parts" and "model.stages.0" in engine["routes"][0]["parts"]
    assert "branches on the values" in candidates(status)["whole"]["reason"]
    assert {worker.check(row(worker, first)) for first in (-1, 1)} == {engine["id"]}
    assert "forward" not in vars(worker.model.stages[0])

    for call, reason in [
        (row(worker, scale=100), OUTSIDE_RANGE),
        (row(worker, 1.25), WROTE),
        (row(worker, 1.75), OTHER_RESULT),
        (row(worker, 1.5), WROTE),
    ]:
        before = state.fallbacks[reason]
        assert worker.check(call) == "original" and state.fallbacks[reason] == before + 1
    assert worker.model.alarms == 1


def test_a_root_that_takes_and_gives_numpy_arrays_is_tuned_by_its_parts(rig):
    worker, draw = start(rig, InNumPy), np.random.default_rng(0)

    def arrays():
        return (np.frombuffer(draw.normal(size=16).tobytes()).reshape(1, 16),), {}

    status = worker.tune(make=arrays)
    assert "NumPy array" in candidates(status)["whole"]["reason"]
    assert worker.check(arrays()) == status["engine"]["id"]
    assert type(worker.call(*arrays()[0])["logits"]) is np.ndarray


def test_repeats_of_a_block_count_together_and_share_their_refusal(rig, monkeypatch, caplog):
    shares = {f"blocks.{n}{inner}": 0.02 for n in range(3) for inner in ("", ".mlp")}
    monkeypatch.setattr(parts, "time_shares", lambda _: shares | {"last": 0.02})
    monkeypatch.setattr(parts, "_LEAST_TOGETHER", 0.05)
    caplog.set_level("INFO", "servetune")
    worker = start(rig, Deep)
    engine = worker.tune(make=lambda: row(worker))["engine"]
    assert engine["routes"][0]["parts"] == [f"model.blocks.{n}.mlp" for n in range(3)]
    assert worker.check(row(worker)) == engine["id"]
    assert caplog.text.count("is no part") == 2


def test_detections_are_gated_at_the_root_by_matching(rig, monkeypatch):
    only(monkeypatch, "int8-smoothed")
    worker = start(rig, Finder, precisions=["int8"], shadow_share=1, shadow_budget=1)

    def image():
        return ([torch.randn(16, generator=worker.draw)],), {}

    engine = worker.tune(make=image)["engine"]
    assert engine["label"] == "int8-smoothed+parts"
    assert 0.95 < engine["figures"]["output.0.boxes.agreement"] < 1
    worker.send(50, image)
    assert worker.answered_by == engine["id"] == worker.status()["engine"]["id"]


@pytest.mark.parametrize(("modules", "label"), [(None, "fp32+parts"), ("model", None)])
def test_parts_are_tried_where_the_whole_is_slower_unless_modules_are_named(
    rig, monkeypatch, modules, label
):
    timed(monkeypatch, **{"original": 10, "fp32": 15, "fp32+parts": 5})
    worker = start(rig, Plain, min_speedup=1.1, **({"modules": modules} if modules else {}))
    monkeypatch.setattr(worker.tuner.board.stopwatch, "rest", lambda: {"model": 0})
    worker.send(make=lambda: row(worker))
    assert (worker.build()["engine"] or {}).get("label") == label
