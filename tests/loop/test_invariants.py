"""One test for each invariant of docs/architecture.md. The sixth is among the tests of calls."""

import errno
import logging
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from servetune.backends.guarded import Guarded
from servetune.control import operations
from servetune.errors import Conflict
from servetune.model.route import LoadedRoute
from servetune.serving.signature_state import PENDING_CALLS
from servetune.store.blobs import FolderBlobs, usage
from servetune.store.store import Store
from servetune.tuning.job.journal import Journal
from servetune.tuning.judging.race import Race
from servetune.tuning.trial import run_trial
from support.rig import candidates, only


def fail(*_, **__):
    raise OSError(errno.EIO, "injected")


def reload(worker):
    worker.store.change(lambda current: current.but(reloads=current.reloads + 1))


@pytest.mark.parametrize(
    ("broken", "activity"),
    [
        ("servetune.serving.interceptor.capture", "recording"),
        ("servetune.serving.interceptor.flatten_call", "routing"),
        ("servetune.store.traffic.TrafficStore.put_sample", "storing samples"),
        ("servetune.policy.decide", "planning a build"),
        ("servetune.model.route.open_runner", "adopting an engine"),
        ("servetune.model.route.LoadedRoute.run", "running the engine"),
    ],
)
def test_invariant_1_tuning_never_fails_a_request(tuned, monkeypatch, caplog, broken, activity):
    worker = tuned()
    monkeypatch.setattr(broken, fail)
    if activity == "adopting an engine":
        reload(worker)
    for _ in range(4):
        worker.check(length=200 if activity == "recording" else None)
        worker.step()
    assert worker.status()["workers"][0]["faults"][activity] >= 1
    warnings = [r.message for r in caplog.records if r.levelno >= logging.WARNING]
    assert sum(f"{activity} failed" in line for line in warnings) == 1


def test_invariant_2_no_engine_serves_before_it_has_passed_and_won(rig, monkeypatch):
    worker = rig("Classifier", min_speedup=1.1)
    times = np.array([[10.0], [2.0], [2.0]])  # the original, the candidate, and what serves
    monkeypatch.setattr(Race, "results", lambda race: times[: len(race._contenders)])
    first = worker.tune()["engine"]["id"]

    times[1] = 1.9
    worker.order(operations.rebuild)
    status = worker.build()
    assert status["builds"][-1]["outcome"] == "kept" and status["engine"]["id"] == first

    # From here on the original disagrees with every engine, the one that serves included.
    monkeypatch.setattr(
        "servetune.tuning.original.samples.Samples.reference",
        lambda _, call: [-call.outputs[0]] if call.outputs else (),
    )
    only(monkeypatch)
    worker.order(operations.rebuild)
    status = worker.build()
    assert status["engine"] is None and "on new samples" in str(status["events"])
    assert worker.check() == "original"


def test_an_engine_that_is_wrong_at_one_rare_size_is_refused(rig, monkeypatch):
    """The fault: wrong classes at one length in a hundred calls, which every mean allows."""
    run = Guarded.run

    def faulty(runner, inputs, *rest):
        found = run(runner, inputs, *rest)
        return [-found[0]] if inputs[0].shape[1] == 33 else found

    # Wide enough for those calls to be among the first that are judged.
    lax = {"max_accuracy_loss": 20, "min_agreement": 0.8, "max_probability_shift": 0.2}
    worker = rig("Text", gate=lax, min_samples=900)
    worker.send(900)
    worker.send(8, length=33)
    monkeypatch.setattr(Guarded, "run", faulty)
    status = worker.build()
    assert status["engine"] is None and "at shape (1, 33)" in status["why"]


def test_invariant_3_a_failed_build_or_an_unreadable_current_changes_nothing(tuned, monkeypatch):
    worker = tuned()
    engine = worker.check()
    monkeypatch.setattr("servetune.tuning.served.maker.run_trial", fail)
    worker.order(operations.rebuild)
    assert "injected" in worker.build()["builds"][-1]["reason"]
    assert worker.check() == engine != "original"

    for path in worker.home.rglob("current.json*"):
        path.write_bytes(b"{")
    worker.step()
    assert worker.check() == engine and "damaged" in worker.status()["why"]


def test_invariant_4_a_request_never_waits_for_a_load_or_the_disk(tuned, monkeypatch):
    worker = tuned()
    engine, stuck, free = worker.check(), threading.Semaphore(0), threading.Event()

    def hang(*_, **__):
        stuck.release()
        free.wait()
        fail()

    reload(worker)
    monkeypatch.setattr(LoadedRoute, "warm", hang)
    threads = [threading.Thread(target=step) for step in (worker.tuner.follow, worker.tuner.keep)]
    try:
        threads[0].start()
        assert stuck.acquire(timeout=60)
        for method in ("get", "put", "names"):
            monkeypatch.setattr(FolderBlobs, method, hang)
        threads[1].start()
        assert stuck.acquire(timeout=60)
        assert {worker.check() for _ in range(2 * PENDING_CALLS)} == {engine}
        assert worker.check(length=200) == "original"
    finally:
        free.set()
        for thread in threads:
            thread.join()


def test_invariant_5_an_engine_is_warmed_and_spot_checked_before_it_is_visible(
    tuned, rig, monkeypatch
):
    events, warm, close = [], LoadedRoute.warm, LoadedRoute.close
    worker = tuned()
    state = worker.tuner.states[0]

    def noting(name, method):
        return lambda route: (events.append((name, state.live.loaded is route)), method(route))

    with monkeypatch.context() as patch:
        patch.setattr(LoadedRoute, "warm", noting("warm", warm))
        patch.setattr(LoadedRoute, "close", noting("close", close))
        old = state.live.loaded
        reload(worker)
        worker.tuner.follow()
    assert events == [("warm", False), ("close", False)] and state.live.loaded is not old

    other = rig("Text")
    forward = other.tuner.interceptors[0]._forward
    other.tuner.interceptors[0]._forward = lambda ids, mask: {
        "logits": -forward(ids, mask)["logits"]
    }
    other.send(5)
    assert other.answered_by == "original" and "spot check" in other.tuner.heartbeat.problem


def test_invariant_7_memory_and_disk_are_bounded(rig, monkeypatch):
    monkeypatch.setattr("servetune.serving.recorder.MAX_SHAPES", 64)
    worker = rig("Text", max_samples=200, max_sample_bytes="200kB")
    draw, sizes = random.Random(0), []
    for _ in range(4):
        worker.send(400, lambda: worker.make_call(length=draw.randint(1, 300)))
        sizes.append(usage(worker.tuner.model.store.documents.blobs, "models")[0])
    (state,) = worker.tuner.states
    assert max(sizes) < 220_000 and len(state.counts) <= 64
    for _ in range(3 * PENDING_CALLS):  # with the background loop stuck
        worker.check(length=draw.randint(300, 900))
    assert len(state.pending) <= PENDING_CALLS


def test_a_full_sample_takes_few_calls_though_it_is_listed_and_each_has_a_new_shape(rig):
    worker = rig("Text", max_samples=20, min_samples=20)
    worker.send(2000, length=260)
    (recorder,), written = worker.tuner.recorders.all, []
    recorder._list()
    recorder._list()
    recorder._write = lambda captured: written.append(captured.inputs[0].shape[1]) or True
    for length in [*range(300, 400), 5]:
        worker.check(length=length)
    worker.step()
    assert len(written) < 20 and written[-1] == 5


def test_keeping_a_full_sample_recent_has_a_budget_while_an_engine_serves(tuned, monkeypatch):
    worker = tuned(max_samples=200)
    assert worker.check() != "original"
    worker.send(50)
    monkeypatch.setattr("servetune.serving.recorder._UPKEEP_RATE", 0.01)
    worker.send(200)
    (recorder,) = worker.tuner.recorders.all
    assert not recorder.state.has_room
    recorder.want_fresh(time.time())
    worker.step()
    assert recorder.state.has_room


WRITER = """
import sys, time
from servetune.machine import Process
from servetune.store.records import Lease
from servetune.store.store import Store
target = Store(sys.argv[1]).model("m").target("t")
target.hold(Lease(process=Process.current(), seen=time.time(), token=sys.argv[2], trigger="test"))
while True:
    print(target.change(lambda now: now.but(reloads=now.reloads + 1)).reloads, flush=True)
    target.documents.writable().put("large", bytes(2**20))
"""


def test_invariant_8_everything_survives_sigkill(tmp_path):
    target, draw = Store(tmp_path).model("m").target("t"), random.Random(0)
    for token in "abcdef":
        command = [sys.executable, "-c", WRITER, tmp_path, token]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            first = writer.stdout.readline()
            assert first and target.builder().token == token
            time.sleep(draw.uniform(0.02, 0.1))
            writer.kill()
            reported = int((first + writer.stdout.read()).split()[-1])
        assert target.current().reloads in (reported, reported + 1) and target.builder() is None
    assert target.documents.blobs.get("large") == bytes(2**20)


def test_a_builder_that_lost_its_lease_cannot_publish(tuned):
    worker = tuned()
    worker.order(operations.rebuild)
    worker.step()
    route = worker.store.current().engines[0].routes[0]
    stale = Journal(worker.jobs[-1], worker.store)
    successor = Journal(worker.jobs[-1], worker.store)
    with pytest.raises(Conflict, match="lost its lease"):
        stale.publish(route)
    assert successor.publish(route)
    successor.close()


def test_an_order_made_while_another_builder_ran_is_out_of_date(tuned):
    worker = tuned()
    worker.order(operations.rebuild)
    worker.step()
    job = worker.jobs[-1]
    running = Journal(job, worker.store)
    late = job.but(id="late", order=job.order.but(basis=worker.store.ledger().runs))
    running.close()
    with pytest.raises(Conflict, match="has been at work"):
        Journal(late, worker.store)


def test_a_crashing_candidate_does_not_end_the_others(rig, monkeypatch):
    run, commands = subprocess.run, []

    def first_one_dies(command, **options):
        commands.append(command)
        crash = [sys.executable, "-c", "import os; os.kill(os.getpid(), 11)"]
        return run(crash if len(commands) == 1 else command, **options)

    monkeypatch.setattr("servetune.tuning.served.maker.run_trial", run_trial)
    monkeypatch.setattr("servetune.tuning.trial.subprocess.run", first_one_dies)
    only(monkeypatch, "int8-smoothed", "fp32")
    found = candidates(rig("Classifier", precisions="auto").tune())
    assert "SIGSEGV" in found["int8-smoothed"]["reason"] and found["fp32"]["published"]
