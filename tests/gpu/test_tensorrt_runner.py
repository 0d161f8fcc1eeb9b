"""The runner on a small real engine: what it gives TensorRT, and what a failed capture leaves."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from library import toys
from servetune import BuildOptions, Profile
from servetune.backends.runner import Declined
from servetune.backends.tensorrt import plans
from servetune.backends.tensorrt.build import build_plan
from servetune.backends.tensorrt.library import is_rtx
from servetune.backends.wrapping import open_runner
from servetune.traffic.drift import OUTSIDE_PROFILES, OUTSIDE_RANGE
from servetune.traffic.layout import Layout
from servetune.traffic.padding import Padding

pytestmark = pytest.mark.gpu
ROWS = 8
LIMITS = [(-10.0, 10.0)]
ONE_BUCKET = Padding(
    layout=Layout(inputs={"x": ("batch", 64)}),
    axes=("batch",),
    buckets=((ROWS,),),
    outputs=(("batch", 64),),
)


def build(folder, dtype=np.float32):
    source, plan = toys.mlp(folder / "mlp.onnx", dtype=dtype), folder / "model.plan"
    profiles = [Profile().add("x", *[(ROWS, 64)] * 3)]
    # Not in this process, where TensorRT would keep Polygraphy's logger for all later tests.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(build_plan, source, plan, profiles, BuildOptions(tf32=False)).result()
    return plan


def answers_rightly(runner, dtype=torch.float32, tolerance=0.02, rows=ROWS):
    x = torch.from_numpy(toys.rows(rows)).double()
    shapes = [(64, 128), (64, 128), (64,)]
    w1, w2, b2 = (torch.from_numpy(toys.weights(i, *s)).double() for i, s in enumerate(shapes))
    (found,) = runner.run([x.to("cuda", dtype)])
    expected = (x @ w1).relu() @ w2.T + b2
    torch.testing.assert_close(found.cpu().double(), expected, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return build(tmp_path_factory.mktemp("plan"))


def test_a_float64_input_is_converted_when_there_is_no_graph(tmp_path):
    runner = open_runner("tensorrt", build(tmp_path, np.float64), limits=LIMITS)
    answers_rightly(runner, torch.float64)
    assert not runner.graphs
    runner.close()


def test_smaller_calls_share_the_graph_of_their_bucket_and_a_declined_one_leaves_no_trace(plan):
    runner = open_runner("tensorrt", plan, limits=LIMITS, padding=ONE_BUCKET)
    for rows, reason in [(5, OUTSIDE_RANGE), (ROWS + 1, OUTSIDE_PROFILES)]:
        with pytest.raises(Declined, match=reason):
            runner.run([torch.full((rows, 64), 11.0, device="cuda")])
    for rows in (3, ROWS, 1):
        answers_rightly(runner, rows=rows)
    assert [graph.captured is not None for graph in runner.graphs.values()] == [True]
    runner.close()


def test_an_engine_built_without_tf32_is_as_exact_as_float32(plan):
    if is_rtx():
        pytest.skip("TensorRT-RTX 1.4 accepts the flag, and uses TF32 all the same")
    runner = open_runner("tensorrt", plan)
    answers_rightly(runner, tolerance=5e-5)  # With TF32 the largest error is about 1e-3.
    runner.close()


def test_a_call_on_the_default_stream_is_ordered_but_tensorrt_gets_another_stream(plan):
    runner, given = open_runner("tensorrt", plan), []
    ready = torch.from_numpy(toys.rows(ROWS)).cuda()
    (expected,) = runner.run([ready])
    context = runner._engine._contexts[0]

    class Watched:
        def __getattr__(self, name):
            return getattr(context, name)

        def execute_async_v3(self, stream):
            given.append(stream)
            return context.execute_async_v3(stream)

    runner._engine._contexts[0] = Watched()
    late = torch.zeros_like(ready)
    torch.cuda._sleep(20_000_000)
    late.copy_(ready)
    found = runner.run([late], then=lambda outputs: outputs[0].clone())
    assert torch.equal(found, expected)
    assert len(given) == 1 and given[0] != torch.cuda.default_stream().cuda_stream


def test_a_failed_capture_is_not_retried_and_leaves_torch_usable(plan, tmp_path):
    """In a process of its own: if this fails, CUDA may be useless to the other tests."""
    (copy := tmp_path / plan.name).write_bytes(plan.read_bytes())
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run([sys.executable, __file__, copy], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def fail_captures(plan):
    """The fault: the engine synchronizes, as a branch on values does, which no capture allows."""
    enqueue, tries = plans.enqueue, []

    def synchronizing(context, stream):
        if torch.cuda.is_current_stream_capturing():
            tries.append(stream)
            stream.synchronize()
        enqueue(context, stream)

    def serve(runner):
        for _ in range(20):
            answers_rightly(runner)
            runner.maintain()
        assert torch.randn(4, device="cuda").isfinite().all()

    plans.enqueue = synchronizing
    serve(open_runner("tensorrt", plan, limits=LIMITS, padding=ONE_BUCKET))
    assert len(tries) == 1, "a fixed shape is tried once, and then served with no graph"

    in_builder = open_runner("tensorrt", plan, limits=LIMITS)
    answers_rightly(in_builder)
    in_builder.save_cache(plan.parent)
    assert len(tries) == 2, "the builder tries, though no shape is frequent"
    assert plan.with_name("model.plan.nographs").exists()
    for padding in (None, ONE_BUCKET):
        serve(open_runner("tensorrt", plan, limits=LIMITS, padding=padding))
    assert len(tries) == 2, "a worker does not try again"

    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**28, "the allocator still gives memory back"

    plans.enqueue = enqueue
    plan.with_name("model.plan.nographs").unlink()
    sound = open_runner("tensorrt", plan, limits=LIMITS, padding=ONE_BUCKET)
    serve(sound)
    assert [one.captured is not None for one in sound.graphs.values()] == [True], "others capture"


if __name__ == "__main__":
    fail_captures(Path(sys.argv[1]))
    os._exit(0)
