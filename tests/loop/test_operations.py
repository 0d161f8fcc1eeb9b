"""What an operator orders, on workers that are stepped by hand."""

import stat

import pytest

from servetune.control import operations
from servetune.errors import Conflict, NotFollowed, UnknownModel


def test_pin_unpin_and_reload_reach_every_worker(tuned):
    first, second = tuned(), tuned()
    engine, loaded = first.check(), second.tuner.lanes[0].live.loaded
    first.order(operations.reload, others=[second])
    assert second.tuner.lanes[0].live.loaded is not loaded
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
    assert not worker.tuner.lanes[0].probes and worker.check() != "original"
