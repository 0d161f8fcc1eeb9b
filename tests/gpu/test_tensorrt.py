"""The loop and the runner on real TensorRT engines. Each test needs a GPU."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from gpu.served import loaded, serving, turned_away
from servetune.backends.runner import Declined
from servetune.backends.tensorrt.backend import TensorRT
from servetune.backends.tensorrt.library import is_rtx
from servetune.control import operations
from servetune.traffic.drift import NOT_FINITE, OUTSIDE_PROFILES, OUTSIDE_RANGE
from support.rig import Rig, candidates, only

pytestmark = pytest.mark.gpu
HALF = 0.03


RANGES, FIXED = (pytest.param(k, marks=pytest.mark.xdist_group(k)) for k in ("ranges", "fixed"))


@pytest.fixture(scope="module", params=[RANGES, FIXED])
def bert(tmp_path_factory, request):
    """With one profile that is a range, as `tensorrt` first builds it, and with fixed shapes."""
    folder, ranges = tmp_path_factory.mktemp("bert"), request.param == "ranges"
    settings = {"device": "cuda", "precisions": ["fp16"], "max_profiles": 1}
    worker = Rig(folder / "worker0", "Bert", home=folder / "home", **settings)
    with pytest.MonkeyPatch.context() as patch:
        if ranges:
            patch.setattr(TensorRT, "refuses_ranges", lambda _: None)
        worker.tune(400)
    engines = {engine.routes[0].label: engine.id for engine in worker.store.current().engines}
    assert {report["verdict"] for report in candidates(worker.status()).values()} == {"pass"}
    if ranges:
        worker.order(operations.pin, engines["fp16"])
    route = loaded(worker).route
    assert route.label in (["fp16"] if ranges else ["fp16", "fp16+pad"])
    assert bool(route.padding) == (not ranges and (is_rtx() or route.label == "fp16+pad"))
    yield worker
    worker.close()


def test_every_shape_is_answered_rightly_padded_or_not(bert):
    for batch, length in [(1, 32), (1, 9), (1, 31), (1, 8), (1, 48), (5, 20), (8, 3), (1, 1)]:
        assert bert.check(batch=batch, length=length, tolerance=HALF) == serving(bert, "fp16")
    assert turned_away(bert, batch=9) == OUTSIDE_PROFILES


def test_invariant_6_outputs_are_not_overwritten_by_the_next_call(bert):
    first = bert.call(**bert.make_call(length=12)[1]).logits
    kept = first.clone()
    bert.call(**bert.make_call(length=12)[1])
    assert bert.answered_by == serving(bert, "fp16") and first.is_cuda and torch.equal(first, kept)


@pytest.mark.parametrize("shape", [{"length": 12}, {"length": 40, "batch": 3}])
def test_guards_turn_away_a_token_outside_its_table(bert, shape):
    _, kwargs = bert.make_call(**shape)
    kwargs["input_ids"][0, 2] = 100
    with pytest.raises(Declined, match=OUTSIDE_RANGE):
        loaded(bert)([kwargs["attention_mask"], kwargs["input_ids"]])
    assert bert.check(**shape, tolerance=HALF) == serving(bert, "fp16")


def test_work_is_ordered_after_the_callers_stream_from_any_thread(bert):
    def late_inputs(shape):
        _, ready = bert.make_call(**shape)
        with torch.no_grad():
            expected = bert.plain(**ready).logits
            late = {name: torch.zeros_like(value) for name, value in ready.items()}
            torch.cuda.current_stream().synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(20_000_000)
                for name, value in ready.items():
                    late[name].copy_(value)
                return bert.model(**late).logits.cpu(), expected.cpu()

    before = bert.tuner.states[0].engine_calls
    with ThreadPoolExecutor(3) as pool:
        for found, expected in pool.map(late_inputs, [{"length": 12}, {"batch": 4}] * 3):
            torch.testing.assert_close(found, expected, atol=HALF, rtol=HALF)
    assert bert.tuner.states[0].engine_calls == before + 6


def test_invariant_4_tensorrt_rtx_runs_only_shapes_that_it_has_compiled(rig):
    if not is_rtx():
        pytest.skip("tensorrt compiles nothing while it runs")
    worker = rig("LengthMatters", device="cuda", precisions=["fp16"])
    worker.tune(400, length=20)
    assert "model.plan.weights" in loaded(worker).route.artifact.files
    assert worker.check(length=20, tolerance=HALF) == serving(worker, "fp16")
    assert turned_away(worker, length=21) == OUTSIDE_PROFILES


def test_a_change_to_the_module_is_seen_while_the_engine_runs(bert):
    def negate(_, __, output):
        return -output

    with contextlib.ExitStack() as hooks:
        for module in (bert.model, bert.plain):
            hooks.enter_context(list(module.modules())[-1].register_forward_hook(negate))
        assert bert.check() == "original"
    assert bert.check(tolerance=HALF) == serving(bert, "fp16")


def test_frequent_shapes_earn_graphs_up_to_the_bound(bert, monkeypatch):
    runner, padding = loaded(bert).runner, loaded(bert).route.padding
    before = set(runner.graphs)
    monkeypatch.setattr("servetune.backends.cuda.runner.MAX_GRAPHS", len(before) + 2)
    for length in (41, 42, 43, 44):
        for _ in range(10):
            assert bert.check(batch=2, length=length, tolerance=HALF) == serving(bert, "fp16")
            bert.tuner.follow()
    earned = [graph for shapes, graph in runner.graphs.items() if shapes not in before]
    has_bucket = padding and padding.bucket(((2, 44), (2, 44)))
    assert [graph.captured is not None for graph in earned] == ([] if has_bucket else [True] * 2)


def test_gpu_and_host_memory_stay_flat_over_swaps(rig, monkeypatch):
    """With one plan: TensorRT-RTX 1.4 never gives back 0.7 MB of each plan that it loads."""
    worker = rig("Classifier", device="cuda", precisions=["fp16"], engine_memory="1KiB")
    worker.tune(400)

    def swap(fails):
        with monkeypatch.context() as patch:
            if fails:
                patch.setattr("servetune.serving.adopter.distances", lambda *_: [9.0])
            worker.store.change(lambda current: current.but(reloads=current.reloads + 1))
            worker.tuner.follow()
        assert bool(worker.tuner.adopter.problem) == fails
        assert worker.check(tolerance=HALF) == serving(worker, "fp16")

    def memory():
        gc.collect()
        return torch.cuda.memory_reserved(), psutil.Process().memory_info().rss

    for index in range(10):
        swap(fails=index % 2 == 0)
    gpu, host = memory()
    free = torch.cuda.mem_get_info()[0]
    for index in range(100):
        swap(fails=index % 2 == 0)
    gpu_after, host_after = memory()
    print(f"reserved {gpu} -> {gpu_after}, host {host} -> {host_after}")
    print(f"free on the card {free} -> {torch.cuda.mem_get_info()[0]}")
    assert gpu_after <= gpu + 32 * 2**20 and host_after <= 1.05 * host


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8", "int8"])
def test_other_precisions_pass_and_serve(rig, precision):
    worker = rig("Classifier", device="cuda", precisions=[precision], gate={"min_agreement": 0.9})
    assert worker.tune(1500)["engine"]["precision"] == precision
    assert worker.check(tolerance=0.5) == serving(worker, precision)


def test_a_permuted_image_is_answered_rightly_and_one_with_nan_is_turned_away(rig):
    worker = rig("Image", device="cuda", precisions=["fp16"])
    worker.tune(400)
    (pixels,), _ = worker.make_call()
    permuted = pixels.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    for _ in range(10):  # with `tensorrt`, first enqueued and then from a graph
        assert worker.check(((permuted,), {}), tolerance=HALF) == serving(worker, "fp16")
        worker.tuner.follow()
    graphs = loaded(worker).runner.graphs.values()
    assert graphs and all(graph.captured is not None for graph in graphs)
    pixels[0, 0, 0, 0] = float("nan")
    assert turned_away(worker, ((pixels,), {})) == OUTSIDE_RANGE


def test_a_rare_input_that_overflows_fp16_goes_to_the_original(rig):
    worker = rig("Overflows", device="cuda", precisions=["fp16"])
    worker.tune(400)
    assert worker.check(tolerance=HALF) == serving(worker, "fp16")
    (x,), _ = worker.make_call()
    x[0, 1] = x[0, 0]
    assert worker.check(((x,), {})) == "original"
    worker.step()
    assert worker.status()["fallbacks"][NOT_FINITE] == 1


def test_a_branch_on_values_in_torchscript_is_kept(rig):
    worker = rig("Scripted", device="cuda", precisions=["fp32"])
    worker.tune(400)
    engine = serving(worker, "fp32", captured=False)
    for value in (1.0, -1.0, 1.0):
        assert worker.check(((torch.full((1, 16), value).cuda(),), {}), tolerance=HALF) == engine


def test_the_gate_refuses_a_wrong_engine(rig, monkeypatch):
    """The fault: scales ten thousand times too small, so that every activation is clipped."""
    from servetune.tuning.calibration.scales import collect_ranges as collect

    monkeypatch.setattr(
        "servetune.tuning.served.source.collect_ranges",
        lambda *a, **k: {n: (low / 1e4, high / 1e4) for n, (low, high) in collect(*a, **k).items()},
    )
    worker = rig("Text", device="cuda", precisions=["fp8"], search_time=0)
    only(monkeypatch, "fp8")
    worker.send(600)
    status = worker.build()
    assert candidates(status)["fp8"]["verdict"] == "refuse" and status["engine"] is None


def test_everything_lives_on_the_workers_gpu(rig):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    worker = rig("Classifier", device="cuda:1", precisions=["fp16"], process=True)
    before = torch.cuda.memory_allocated(0)
    worker.send(400)
    worker.until(lambda status: status["engine"])
    assert worker.check(tolerance=HALF) == serving(worker, "fp16")
    assert torch.cuda.memory_allocated(0) == before
