"""Workers whose backends differ, or have been upgraded, on one target."""

import pytest

from servetune import backends
from servetune.control import operations
from servetune.control.bake import bake
from servetune.errors import Conflict
from servetune.hosts.torchserve.archives import make_archive
from servetune.policy import Order, Snapshot, Traffic, Wait, decide
from servetune.settings import Settings
from servetune.store.baked import FOLDER
from servetune.store.manifests import OTHER_RELEASES, Current
from servetune.store.records import Attempt, Ledger
from servetune.traffic.reservoir import Entry
from support.released import as_released

LATER = "runtime 99"


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(backends.usable("cpu")[0], "release", lambda: LATER)


def release(worker):
    return worker.tuner.states[0].live.loaded.route.release


def stop(worker):
    worker.tuner.model.forget(worker.tuner.heartbeat)


def test_an_upgrade_is_built_for_once_and_the_earlier_release_serves_on(tuned, upgrade):
    old = tuned()
    earlier = release(old)
    upgrade()
    new = tuned()
    assert new.tuner.target.id == old.tuner.target.id and new.check() == "original"
    assert f"built with {earlier}, but a worker has {LATER}" in new.status()["why"]
    assert "Reloaded" in old.order(operations.reload, others=[new])

    status = new.build()
    old.step()
    assert [route["release"] for route in status["engine"]["routes"]] == [LATER]
    assert (release(old), release(new)) == (earlier, LATER) and "built with" not in status["why"]
    assert "original" not in (old.check(), new.check()) and not old.jobs and not new.jobs

    old.order(operations.rollback, others=[new])
    assert old.check() != "original" == new.check() and not old.jobs and not new.jobs


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(
    ("order", "why"), [((operations.pin, "original"), "Pinned"), ((operations.rollback,), "rolled")]
)
def test_a_pin_and_a_rollback_survive_an_upgrade(tuned, upgrade, order, why, released):
    first = tuned()
    first.order(*order)
    if released:
        as_released(first)
        first = tuned()
    stop(first)
    upgrade()
    worker = tuned()
    assert worker.check() == "original" and why in worker.status()["why"] and not worker.jobs


@pytest.mark.parametrize("released", [False, True])
def test_a_further_backend_loses_no_pin_and_orders_no_build(tuned, released):
    pytest.importorskip("openvino")
    first = tuned()
    engine = first.check()
    first.order(operations.pin)
    if released:
        as_released(first)
    stop(first)
    worker = tuned(backends=["onnxruntime", "openvino"])
    assert worker.tuner.target.hardware != first.tuner.target.hardware
    assert worker.check() == worker.status()["pin"] == engine
    worker.order(operations.unpin)
    worker.send(3)
    assert worker.check() == engine and not worker.jobs


def test_a_route_under_the_released_id_serves_only_its_own_release(tuned, rig, upgrade, tmp_path):
    first = tuned()
    engine, earlier = first.check(), release(first)
    as_released(first)
    heir = tuned()
    assert heir.check() == engine and heir.tuner.target.id != first.tuner.target.id
    assert heir.status()["engine"]["routes"][0]["release"] == earlier and not heir.jobs
    make_archive(tmp_path / "served", "m", heir.handler_file, [])
    bake("m", tmp_path / "baked", tmp_path / "served", heir.home)
    stop(heir)

    def from_archive(home):
        worker = rig("Text", home=tmp_path / home, files=tmp_path / "baked" / FOLDER)
        worker.send()
        return worker

    assert from_archive("one").check() == engine
    upgrade()
    worker = tuned()
    assert worker.check() == "original" and worker.jobs
    assert f"built with {earlier}" in worker.status()["why"]
    with pytest.raises(Conflict, match="none to reload"):
        operations.reload("m", worker.home)
    checked = from_archive("two")
    assert checked.check() not in ("original", engine) and release(checked) == LATER


@pytest.fixture
def route(tuned):
    return tuned().store.current().engines[0].routes[0]


def test_an_engine_mixes_backends_and_keeps_few_routes_that_its_builder_cannot_run(route):
    other = route.but(signature=route.signature.but(module="other"), release="b 1")
    current = Current().publishing(other, 0, [], "a 0, b 1 on cpu")
    for number in range(9):
        current = current.publishing(route.but(release=f"a {number}"), 0, [], f"a {number} on cpu")

    def releases(hardware):
        return [each.release for each in current.seen_by(hardware).serving().routes]

    assert len(current.serving().routes) == 2 + OTHER_RELEASES
    assert releases("a 8, b 1 on cpu") == ["b 1", "a 8"] and releases("a 7 on cpu") == ["a 7"]
    assert releases("a 88, b 1 on cpu") == ["b 1"]


def decision(signature, current, ledger, hardware):
    entries = [Entry(str(n), "1x4", 1, 1, 1, 900.0, 0.0) for n in range(10)]
    snapshot = Snapshot(1000.0, [Traffic(signature, entries)], current, ledger, hardware)
    return decide(snapshot, Settings(min_samples=10))


def test_a_further_backend_does_not_rebuild_what_serves(route):
    key, current = route.signature.id, Current().publishing(route.but(release="a 1"), 0, [], "")
    ledger = Ledger(attempts={key: Attempt(outcome="published")}, hardware="a 1 on cpu")
    assert isinstance(decision(key, current, ledger, "a 1, b 1 on cpu"), Wait)
    assert isinstance(decision(key, current, ledger, "b 1 on cpu"), Order)


def test_each_release_is_refused_once_and_blocks_no_other():
    current, ledger, fleet = Current(), Ledger(), ("a 1 on cpu", "a 2 on cpu")
    for hardware in fleet:
        assert isinstance(decision("s", current, ledger, hardware), Order)
        refused = Attempt(outcome="refused", reason=hardware, final=True)
        ledger = ledger.seen_by(hardware, current).but(attempts={"s": refused})
    for hardware in fleet:
        assert decision("s", current, ledger, hardware) == Wait(f"Not tuned: {hardware}")
