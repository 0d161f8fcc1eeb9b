"""Archives that carry their engine."""

import pytest

from servetune import backends
from servetune.backends.onnx.session import Session
from servetune.control import operations
from servetune.control.bake import bake
from servetune.errors import Conflict
from servetune.hosts.torchserve.archives import make_archive, wrap_archive
from servetune.serving import probation
from servetune.store.baked import FOLDER


@pytest.fixture
def baked(tuned, rig, tmp_path):
    """Makes workers of a baked archive, each with an empty store."""
    worker = tuned()
    make_archive(tmp_path / "served", "m", worker.handler_file, [])
    said = bake("m", tmp_path / "baked", tmp_path / "served", worker.home)
    assert worker.check() in said
    assert not [path for path in (tmp_path / "baked").rglob("*") if "sample" in path.name]

    def make(home=tmp_path / "empty", **options):
        fresh = rig("Text", home=home, files=tmp_path / "baked" / FOLDER, **options)
        fresh.send(3)
        return fresh

    return make


def test_it_starts_tuned_builds_nothing_and_can_be_rolled_back(baked):
    worker = baked()
    worker.send(400)
    assert worker.check() != "original" and not worker.jobs
    worker.order(operations.rollback)
    assert worker.check() == baked().check() == "original"


def test_it_starts_tuned_with_no_usable_store(baked, tmp_path):
    (tmp_path / "file").touch()
    assert baked(home=tmp_path / "file/home").check() != "original"


def test_a_purge_from_before_its_time_is_not_due_while_the_store_is_unseeded(baked, monkeypatch):
    monkeypatch.setattr("servetune.serving.planner.seed", lambda *_: None)
    baked().store.change(lambda current: current.but(purges=1))
    assert baked().tuner.heartbeat.purges == 1


def samples(worker):
    return list((worker.home / "models/m/traffic").rglob("*"))


def test_frozen_it_serves_with_shadow_checks_and_writes_no_sample(baked):
    worker = baked(mode="frozen", shadow_share=1, shadow_budget=1)
    worker.send(400)
    status = worker.status()
    assert worker.check() != "original" and not worker.jobs and not samples(worker)
    assert status["workers"][0]["shadow_rows"] and "frozen" in status["why"]
    with pytest.raises(Conflict, match="is frozen"):
        operations.rebuild("m", worker.home)
    worker.order(operations.rollback)
    assert worker.check() == "original" and worker.status()["state"] == "untuned"


def another_release(monkeypatch):
    monkeypatch.setattr(backends.usable("cpu")[0], "release", lambda: "runtime 99")
    return {}, "a worker has runtime 99"


def another_cpu(monkeypatch):
    monkeypatch.setattr("servetune.model.identity._CPU_FEATURES", {"fpu", "fp"})
    return {}, "a worker runs on"


def another_gate(monkeypatch):
    return {"gate": {"min_agreement": 0.99}}, "gated with other settings"


def see_through(worker):
    for _ in range(20):
        worker.send(10)


@pytest.mark.parametrize("usable_store", [True, False])
@pytest.mark.parametrize("change", [another_release, another_cpu, another_gate])
def test_elsewhere_it_serves_once_live_calls_have_checked_it(
    baked, monkeypatch, tmp_path, caplog, change, usable_store
):
    settings, difference = change(monkeypatch)
    (tmp_path / "file").touch()
    home = tmp_path / ("empty" if usable_store else "file/home")
    worker = baked(home, mode="frozen", **settings)
    assert worker.check() == "original" and difference in caplog.text
    if usable_store:
        assert worker.status()["state"] == "building" and difference in worker.status()["why"]
    see_through(worker)
    assert worker.check() != "original" and not worker.jobs
    if usable_store:
        assert "baked engine" not in worker.status()["why"] and not samples(worker)
        second = baked(mode="frozen", **settings)
        assert second.check() != "original"
        worker.order(operations.rollback, others=[second])
        see_through(worker)
        assert worker.check() == "original"


@pytest.mark.parametrize(("least", "serves"), [(0.91, True), (0.95, False)])
def test_greedy_outputs_count_as_its_build_found_them(baked, monkeypatch, least, serves):
    def verdict(check, usual=probation._Trial._verdict):
        check.loaded.take(check.loaded.route.but(figures={"same_sequences": 0.92}))
        return usual(check)

    monkeypatch.setattr(probation._Trial, "_verdict", verdict)
    worker = baked(mode="frozen", gate={"min_same_sequences": least})
    see_through(worker)
    assert (worker.check() != "original") == serves
    assert serves or "greedy outputs" in worker.status()["why"]


def test_one_that_another_release_runs_wrongly_never_serves(baked, monkeypatch):
    another_release(monkeypatch)
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda *call: [-output for output in run(*call)])
    worker = baked(mode="frozen")
    see_through(worker)
    status = worker.status()
    assert status["engine_share"] == 0 and status["state"] == "untuned"
    assert "It does not serve" in status["why"] and "Bake it again" in status["why"]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"seed": 1}, "built from other weights"),
        ({"precisions": ["int8"]}, "precisions leaves out fp32"),
        ({"min_speedup": 1000}, "where 1000 is needed"),
    ],
)
def test_one_that_cannot_serve_says_what_differs_and_tuning_starts_afresh(baked, options, why):
    worker = baked(**options)
    see_through(worker)
    worker.send()
    assert worker.check() == "original" and worker.jobs and why in worker.status()["why"]


def test_wrapping_again_keeps_the_engine(baked, tmp_path):
    def files(archive):
        return sorted(p.relative_to(archive) for p in (archive / FOLDER).rglob("*"))

    wrap_archive(tmp_path / "baked", tmp_path / "again", {"mode": "frozen"})
    assert files(tmp_path / "again") == files(tmp_path / "baked") != []


def test_there_must_be_an_engine(rig, tmp_path):
    with pytest.raises(Conflict, match="none to bake in"):
        bake("m", tmp_path / "baked.mar", home=rig("Text").home)
