"""The loop on real AOTInductor packages."""

import pytest
import torch

from gpu.served import loaded, serving, turned_away
from servetune.model.route import ODD_MASK
from servetune.traffic.drift import NOT_FINITE

pytestmark = pytest.mark.gpu
COMPILED = {"device": "cuda", "backends": ["inductor"], "precisions": ["fp16"], "build_threads": 2}
HALF = 0.03


@pytest.mark.parametrize(("model", "by_row"), [("Bert", 2), ("ModernBert", 1)])
def test_batches_are_packed_and_other_padding_is_turned_away(rig, model, by_row):
    worker = rig(model, **COMPILED)
    worker.tune(40, batch=48)
    engine, route = serving(worker, "fp16", backend="inductor"), loaded(worker).route
    assert route.label == "inductor-fp16+packed"
    package, ways = loaded(worker).runner._engine, set()
    assert len(package._packing.by_row) == by_row
    for shape in ({}, {"length": 9, "pad_to": 32}, {"length": 32}, {"length": 20, "pad_to": 31}):
        call = worker.make_call(batch=48, **shape)
        assert worker.check(call, tolerance=HALF) == engine
        ways.add(package.choose([call[1][n] for n in route.signature.names]))
    assert len(ways) >= 3
    for batch, length in [(1, 1), (1, 9), (3, 48), (90, 40)]:
        assert worker.check(batch=batch, length=length, tolerance=HALF) == engine
    _, call = worker.make_call(batch=48)
    assert turned_away(worker, ((), {name: t.flip(1) for name, t in call.items()})) == ODD_MASK
    assert turned_away(worker, ((), call | {"input_ids": call["input_ids"].clamp(5)})) == NOT_FINITE


def test_sounds_of_any_length_run_compiled_with_no_graph(rig):
    worker = rig("MinimumLength", **COMPILED)
    lengths = iter(range(100, 1600))
    worker.tune(1500, lambda: worker.make_call(length=next(lengths)))
    engine = serving(worker, "fp16", backend="inductor")
    assert all(worker.check(length=n, tolerance=HALF) == engine for n in (50, 101, 1024, 2047))
    assert not loaded(worker).runner.graphs


def test_a_call_that_would_saturate_fp8_goes_to_the_original(rig):
    settings = COMPILED | {"precisions": ["fp8"], "gate": {"min_agreement": 0.5}}
    settings["gate"] |= {"max_accuracy_loss": 20, "max_probability_shift": 0.2}
    worker = rig("Overflows", **settings)
    worker.tune(1500)
    assert worker.check(tolerance=0.5) == serving(worker, "fp8", backend="inductor")
    (x,), _ = worker.make_call()
    x[0, 1] = x[0, 0] + 0.005
    assert torch.isfinite(worker.plain(x)).all()
    assert turned_away(worker, ((x,), {})) == NOT_FINITE
