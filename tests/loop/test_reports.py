"""What the status and the commands say of requests, candidates, refusals and queues."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from servetune.control import operations
from servetune.control.cli import app
from servetune.errors import NotFollowed
from servetune.quantities import rounded
from servetune.serving.reporter import Reporter
from servetune.serving.stopwatch import Lap
from servetune.tuning.job.queue import Queue
from support.rig import only, timed


def printed(worker):
    env = {"SERVETUNE_HOME": str(worker.home), "COLUMNS": "80"}
    output = CliRunner().invoke(app, ["status", "m"], env=env).output
    assert [line for line in output.splitlines() if len(line) > 80 and "/" not in line] == []
    return " ".join(output.split())


def test_the_request_leads_and_its_bottleneck_is_named(tuned, monkeypatch):
    worker, gauges = tuned(), {}
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", iter([0.0, 0.050]).__next__)
        with worker.tuner.board.stopwatch.timing() as laps:
            laps.append(Lap("model", 0.004, 0.001, 6.0))
    worker.step()
    status = worker.status()
    assert [status["request"][k] for k in ("before_ms", "after_ms", "module_share")] == [
        55,
        50,
        0.02,
    ]
    assert status["why"].startswith("A request takes 50 ms in the handler, from about 55: 1.10 t")
    assert "at 90%, is now postprocessing" in printed(worker) and "call alone" in status["why"]

    reporter = Reporter(worker.tuner, lambda name, value, *_: gauges.update({name: value}))
    reporter.report(worker.tuner.heartbeat)
    assert (gauges["RequestBeforeMs"], gauges["ModuleShare"]) == (55, 0.02) and gauges["Coverage"]

    worker.order(operations.rollback)
    assert worker.status()["request"] is None


def test_a_slow_candidate_is_called_so_and_a_refusal_has_a_remedy_a_log_and_a_status(
    rig, monkeypatch
):
    only(monkeypatch, "fp32")
    timed(monkeypatch, original=10, fp32=12)
    worker = rig("Text", min_speedup=1.1, modules="model")
    worker.send()
    worker.build()
    said = printed(worker)
    assert "fp32 too slow 0.83x original loses 0.00 points" in said
    assert "lower servetune.min_speedup" in said and f"Log: {worker.status()['log']}" in said

    def build_when_asked(job, log):
        worker.tuner.launcher.start = lambda job, log: worker.jobs.append(job)
        worker.build()

    worker.tuner.launcher.start = build_when_asked
    with pytest.raises(NotFollowed, match=r"\(refused\).*Log: "):
        worker.order(operations.rebuild, wait=True)

    worker.tuner.model.beat(worker.tuner.heartbeat.but(closed=True))
    assert worker.status()["state"] == "stopped" and "only 0.83 times" in worker.status()["why"]


def test_a_workers_own_refusal_is_in_the_log_that_the_status_names(rig):
    worker = rig("Hooked")
    worker.send(5)
    status = worker.status()
    assert status["log"] in status["why"] and "hook" in Path(status["log"]).read_text()


def test_the_threads_are_set_for_torch_and_for_the_engine(rig):
    usual = torch.get_num_threads()
    try:
        assert rig("Text", threads=3).tuner.threads == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(usual)


def test_builders_queue_by_name_and_a_dead_one_holds_no_place(tmp_path):
    code = "import sys, pathlib, servetune.tuning.job.queue as q; "
    code += "q.Queue(pathlib.Path(sys.argv[1]), 'dead').join()"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    first, second, third = queues = [Queue(tmp_path, name) for name in "abc"]
    for queue in queues:
        queue.join()
    assert [queue.ahead() for queue in queues] == [[], ["a"], ["a", "b"]]
    first.leave()
    assert (second.ahead(), third.ahead()) == ([], ["b"])


@pytest.mark.parametrize(
    ("ms", "text"), [(1403.2, "1,400"), (999.9, "1,000"), (12.345, "12.3"), (0.00123456, "0.00123")]
)
def test_times_have_no_exponent(ms, text):
    assert rounded(ms) == text
