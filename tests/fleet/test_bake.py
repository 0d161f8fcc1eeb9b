"""Archives that carry their engine."""

import pytest

from servetune.control import operations
from servetune.control.bake import bake
from servetune.errors import Conflict
from servetune.hosts.torchserve.archives import make_archive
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


def test_on_other_hardware_it_tunes_afresh(baked, monkeypatch):
    monkeypatch.setattr("servetune.model.identity._CPU_FEATURES", {"fpu", "fp"})
    worker = baked()
    worker.send()
    assert worker.check() == "original" and worker.jobs


def test_there_must_be_an_engine(rig, tmp_path):
    with pytest.raises(Conflict, match="none to bake in"):
        bake("m", tmp_path / "baked.mar", home=rig("Text").home)
