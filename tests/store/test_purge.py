"""A marker is planted in requests, and every file is searched for it afterwards."""

import json
import logging
import shutil
import subprocess
import sys
import uuid
from types import SimpleNamespace

import psutil
import pytest
import torch

from servetune.control import operations
from servetune.errors import Conflict
from servetune.hosts.torchserve.reporter import Reporter
from servetune.model import structure
from servetune.serving.faults import Faults
from servetune.store.blobs import FolderBlobs
from servetune.store.records import Attempt, Build, CandidateReport
from servetune.store.store import LOCAL
from servetune.tuning.job.journal import Journal
from support import zoo

MARKER = f"m{uuid.uuid4().hex[:20]}"  # in no source file, so it is no word of a model's own


class Keyed(zoo.Classifier):
    def forward(self, batch=None, option=None, **more):
        return super().forward(sum((batch or more).values()))


class Quoting(zoo.Classifier):
    rejects = False

    def forward(self, x):
        if self.rejects:
            raise KeyError(f"cannot take {MARKER}")
        return super().forward(x)


def holder(kind):
    def make():
        torch.manual_seed(0)
        return SimpleNamespace(model=kind().eval())

    return make


def serve(rig, kind, **options):
    worker = rig(holder(kind), **options)
    worker.model = worker.holder.model
    return worker


def row():
    return torch.randn(1, 16)


def holding(*folders):
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return [path for path in paths if MARKER.encode() in path.read_bytes() + bytes(path)]


def described(worker):
    reporter = Reporter(worker.tuner)
    reporter.report(worker.tuner.heartbeat)
    return reporter.public_status()


CALLS = {
    "key": lambda: (({MARKER: row()},), {}),
    "keyword": lambda: ((), {MARKER: row()}),
    "option": lambda: (({"x": row()}, MARKER), {}),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_word_is_stored_only_when_frequent_and_counted_afresh_after_a_purge(rig, call):
    worker = serve(rig, Keyed)
    worker.send(1, call)
    assert not holding(worker.home)
    worker.send(30, call)
    assert holding(worker.home)
    worker.order(operations.purge)
    worker.send(1, call)
    assert not holding(worker.home)
    worker.send(30, call)
    assert holding(worker.home)


def test_a_number_among_the_arguments_goes_with_the_samples(rig):
    worker = serve(rig, Keyed)
    worker.send(30, lambda: (({"x": row()}, 987654321987), {}))
    (signature,) = worker.home.rglob("signature.json")
    assert b"987654321987" in signature.read_bytes()
    worker.order(operations.purge)
    for recorder in worker.tuner.recorders.all:
        recorder._list()
    assert not signature.exists()


def test_the_keywords_that_a_module_declares_are_no_words():
    def forward(x, *, mask=None, **more): ...

    def has_words(*args, **kwargs):
        return structure.has_words(structure.flatten_call(args, kwargs, []), forward)

    assert not has_words(row(), mask=[row(), None, 2]) and not has_words(x=row())
    assert has_words(row(), other=row()) and has_words(mask=[{7: row()}]) and has_words(row(), "a")


def test_an_engine_for_a_requests_key_is_hidden_and_purged_and_the_models_own_stays(rig):
    def own():
        return ({"pixel-values": row(), "image/encoded": row()},), {}

    worker = serve(rig, Keyed)
    worker.tune(make=own)
    assert "batch.pixel-values" in described(worker)["engine"]["routes"][0]["call"]
    assert worker.tuner.states[0].id == "a70ab606a403"  # as released
    assert MARKER in json.dumps(worker.tune(300, CALLS["key"]))
    assert described(worker)["state"] == "tuned" and MARKER not in json.dumps(described(worker))

    assert "Engines deleted" in worker.order(operations.purge)
    worker.send(1, CALLS["key"])
    assert worker.answered_by == "original" and not holding(worker.home)
    worker.send(1, own)
    assert worker.answered_by == described(worker)["engine"]["id"]
    assert "servetune status" not in described(worker)["why"] and not worker.store.worded()


def test_engines_go_too_if_asked(tuned):
    worker = tuned()
    worker.order(operations.purge, engines=True)
    assert worker.check() == "original" and not worker.store.artifacts()
    assert "Recording traffic" in worker.status()["why"]


def test_the_text_of_a_modules_error_is_never_written_but_its_place_is(rig, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "servetune")
    worker = serve(rig, Quoting)
    worker.send(240, lambda: ((row(),), {}))
    monkeypatch.setattr(Quoting, "rejects", True)
    reason = worker.build()["builds"][-1]["reason"]
    assert "KeyError at test_purge.py:" in reason and "in forward" in reason
    faults = Faults()
    with faults.border("a shadow check"):
        Quoting()(row())
    assert caplog.text.count('raise KeyError(f"cannot take') == 2
    assert MARKER not in caplog.text + str(faults.latest) and not holding(worker.home)


def test_what_an_earlier_release_quoted_goes_from_every_document_and_log(tuned):
    worker, gone = tuned(), tuned()
    model, engine, quote = worker.tuner.model, worker.check(), f"KeyError: {MARKER}"
    failed = CandidateReport(
        signature="s", module="m", label="l", precision="p", verdict="failed", reason=quote
    )
    build = Build(trigger="t", started=0, reason=quote, candidates=(failed,))
    attempts = dict.fromkeys(("s", worker.tuner.states[0].id), Attempt(reason=quote, final=True))
    worker.store.record(lambda ledger: ledger.finishing(build).but(attempts=attempts))
    worker.store.note(f"Build finished: {quote}")
    beat = gone.tuner.heartbeat
    model.beat(beat.but(problem=quote, why=quote, process=beat.process.but(started=-9)))
    model.log_file("another-version").write_text(quote)
    (work := model.work_folder("another-version") / "calibration").mkdir(parents=True)
    (work / "0.safetensors").write_text(quote)
    worker.step()
    worker.order(operations.purge)
    assert not holding(worker.home) and worker.check() == engine


def test_a_killed_writers_file_goes_and_a_living_writers_stays(tuned):
    worker = tuned()
    program = f"""
import os, pathlib
from servetune.store.blobs import FolderBlobs
os.replace = lambda *_: os._exit(9)
FolderBlobs(pathlib.Path({str(worker.home)!r})).put("models/m/sample", b"{MARKER}" * 9999)
"""
    subprocess.run([sys.executable, "-c", program], check=False)
    assert holding(worker.home / ".incoming")
    with FolderBlobs(worker.home)._writing("models/other/file", durable=False) as file:
        file.write(b"another model's")
        file.flush()
        worker.order(operations.purge)
    assert not holding(worker.home) and (worker.home / "models/other/file").exists()


def test_a_builder_writes_nothing_after_a_purge_and_an_order_from_before_is_void(rig):
    worker = rig("Classifier")
    worker.send()
    job = worker.jobs[-1]
    journal = Journal(job, worker.store)
    journal.stage(f"exporting model({MARKER})")
    worker.order(operations.purge, timeout=20)
    for write in (
        lambda: journal.abandon("failed", MARKER, True),
        lambda: journal.stage(MARKER),
        lambda: Journal(job, worker.store),
    ):
        with pytest.raises(Conflict):
            write()
    assert not holding(worker.home) and "Recording traffic" in worker.status()["why"]


@pytest.mark.parametrize("followed", [True, False], ids=["by its worker", "by itself"])
def test_a_running_builder_is_ended(rig, followed):
    worker = rig("Classifier", process=True)
    worker.handler_file.write_text("import time\ntime.sleep(600)\n")
    worker.send()
    status = worker.until(lambda s: s["builder"] and s["builder"]["stage"] == "loading the model")
    builder = psutil.Process(status["builder"]["pid"])
    if followed:
        worker.order(operations.purge, timeout=20)
    else:  # as on a Ray node, whose worker is far away
        worker.tuner.model.forget(beat := worker.tuner.heartbeat)
        worker.tuner.model.beat(beat.but(process=beat.process.but(started=-9)))
        operations.purge("m", worker.home, timeout=20)
        assert worker.tuner.launcher._process.wait(20) == 0
    assert not builder.is_running() and not list(worker.home.glob(".local/*/m/*"))
    worker.step()
    assert "Recording traffic" in worker.status()["why"]


def test_every_replica_of_a_remote_store_clears_its_own_disk(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("servetune.store.blobs._is_networked", lambda _: True)
    monkeypatch.setattr("servetune.store.store.REMOTE", LOCAL)
    running, stopped = tmp_path / "running", tmp_path / "stopped"
    monkeypatch.setenv("SERVETUNE_CACHE", str(running))
    worker = rig("Classifier")
    model = worker.tuner.model
    model.log_file("t").write_text(MARKER)
    for folder in (model.work_folder("t"), model.store.scratch("cache", "m", "export")):
        folder.mkdir(exist_ok=True)
        (folder / "file").write_text(MARKER)
    shutil.copytree(running, stopped)

    monkeypatch.setenv("SERVETUNE_CACHE", str(tmp_path / "operator"))
    worker.order(operations.purge)
    assert not holding(running) and len(holding(stopped)) == 3
    monkeypatch.setenv("SERVETUNE_CACHE", str(stopped))
    rig("Classifier")
    assert not holding(stopped)


def test_a_store_that_the_model_has_left_is_purged_too(rig, tmp_path):
    before = rig("Classifier")
    before.send(3)
    before.tuner.model.forget(before.tuner.heartbeat)
    after = rig("Classifier", store=str(tmp_path / "other"))
    after.send(2)
    assert "Deleted 5 samples" in after.order(operations.purge)
