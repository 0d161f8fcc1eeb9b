"""What an operator orders, on workers that are stepped by hand."""

import shutil
import stat

import pytest

from servetune.control import operations
from servetune.errors import Conflict, NotFollowed, UnknownModel
from servetune.store.manifests import Ban, Current, Engine
from servetune.tuning.job.journal import Journal
from support.rig import Rig


def test_pin_unpin_and_reload_reach_every_worker(tuned):
    first, second = tuned(), tuned()
    engine, loaded = first.check(), second.tuner.states[0].live.loaded
    first.order(operations.reload, others=[second])
    assert second.tuner.states[0].live.loaded is not loaded
    first.order(operations.pin, "original", others=[second])
    assert first.check() == second.check() == "original" and "Pinned" in first.status()["why"]
    first.order(operations.unpin, others=[second])
    assert first.check() == second.check() == engine


def test_a_rolled_back_engine_is_not_published_again_by_itself(tuned):
    worker = tuned(cooldown=0, drift_window=100)
    engine = worker.check()
    worker.order(operations.rollback)
    worker.send(400, length=300)
    assert worker.check() == "original" and not worker.jobs
    with pytest.raises(Conflict, match="nothing to roll back"):
        worker.order(operations.rollback)
    worker.order(operations.pin, engine)
    assert worker.check() == engine


def test_observing_swaps_nothing_until_the_engine_is_pinned(tuned):
    worker = tuned(mode="observe")
    assert worker.check() == "original" and "once you pin it" in worker.status()["why"]
    assert worker.check() not in worker.order(operations.pin)
    assert worker.check() != "original"


def test_a_worker_that_does_not_follow_is_named(tuned):
    worker = tuned()
    with pytest.raises(NotFollowed, match="has not followed"):
        operations.reload("m", worker.home, timeout=0.1)


def test_wrong_names_are_explained(tuned):
    worker = tuned()
    with pytest.raises(Conflict, match=f"Pin one of: {worker.check()}, original"):
        operations.pin("m", "nothing", worker.home)
    with pytest.raises(UnknownModel, match="Did you mean m"):
        operations.reload("mm", worker.home)


def test_purge_deletes_the_samples_which_were_private(tuned):
    worker = tuned()
    samples = list(worker.home.glob("models/*/traffic/*/samples/*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in samples} == {0o600}
    assert f"Deleted {len(samples)} samples" in worker.order(operations.purge)
    assert not list(worker.home.glob("models/*/traffic/*/samples/*"))
    assert not worker.tuner.states[0].probes and worker.check() != "original"


def test_an_earlier_purge_does_not_make_a_new_worker_delete_samples(tuned, rig, monkeypatch):
    first = tuned()
    first.order(operations.purge)
    first.send(50)
    with monkeypatch.context() as patch:
        patch.setattr(Rig, "step", lambda _: None)
        second = rig("Text")
    second.send(2)
    assert len(list(first.home.glob("models/*/traffic/*/samples/*"))) >= 52


def test_losing_a_pinned_engine_never_brings_back_the_one_that_was_pinned_away_from():
    engines = tuple(Engine(id=name, routes=(), published=0) for name in ("new", "middle", "old"))
    current = Current(published="new", engines=engines, pin="middle")
    ban = Ban(engine="middle", kind="rollback", reason="", time=0)
    assert current.banning(ban).serving().id == "old"
    assert current.banning(ban.but(kind="withdrawn")).serving() is None


def test_a_rebuild_overrules_a_rollback_even_if_its_first_builder_is_killed(tuned, monkeypatch):
    monkeypatch.setattr("servetune.policy._FIRST_RETRY", 0)
    worker = tuned()
    worker.order(operations.rollback)
    worker.order(operations.rebuild)
    worker.step()
    Journal(worker.jobs[-1], worker.store).close()
    assert worker.build()["state"] == "tuned"


def test_a_deleted_store_keeps_the_engine_and_a_pin_to_the_original(tuned):
    worker = tuned()
    engine = worker.check()
    shutil.rmtree(worker.home)
    worker.store.change(lambda current: current.but(builder="a builder has started"))
    worker.send(2)
    assert worker.check() == engine and "store has lost" in worker.status()["why"]

    worker.order(operations.pin, "original")
    shutil.rmtree(worker.home)
    worker.send(2)
    assert worker.check() == worker.status()["pin"] == "original"
