"""What happens to one route of an engine leaves the others alone."""

import shutil
import time

import pytest
from typer.testing import CliRunner

from servetune.control import operations
from servetune.control.bake import bake
from servetune.control.cli import app
from servetune.control.endpoint import answer
from servetune.errors import Conflict
from servetune.hosts.torchserve.archives import make_archive
from servetune.model.route import LoadedRoute
from servetune.store.baked import FOLDER
from servetune.store.manifests import Ban
from servetune.store.purge import _without_routes
from support.rig import Rig


def by_name(worker):
    """A call of the second signature."""
    ids, mask = worker.make_call()[0]
    return (), {"ids": ids.int(), "mask": mask}


def served(worker):
    """Whether an engine answers the first signature, and the second."""
    worker.send(3)
    worker.send(3, lambda: by_name(worker))
    return worker.check() != "original", worker.check(by_name(worker)) != "original"


def routes(worker):
    found = worker.store.current().serving().routes
    return sorted(found, key=lambda route: "int32" in str(route.signature.arguments))


@pytest.fixture(scope="module")
def _home(_tuned_home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    worker = Rig(folder / "workery", "Text", home=shutil.copytree(_tuned_home, folder / "home"))
    worker.tune(make=lambda: by_name(worker))
    worker.tuner.model.forget(worker.tuner.heartbeat)
    worker.close()
    return folder / "home"


@pytest.fixture
def worker(_home, rig, tmp_path):
    shutil.copytree(_home, tmp_path / "home")
    made = rig("Text")
    assert served(made) == (True, True)
    return made


def test_one_route_is_rolled_back_while_the_others_serve_and_are_built(worker):
    first, second = routes(worker)
    with pytest.raises(Conflict, match=f"Name one of: .*{second.signature.id}"):
        worker.order(operations.rollback, signature="nothing")
    worker.order(operations.rollback, signature=first.signature.id)
    assert served(worker) == (False, True) and not worker.jobs

    worker.store.change(lambda current: current.but(published=None))
    worker.store.record(
        lambda ledger: ledger.but(attempts={k: a.but(time=0) for k, a in ledger.attempts.items()})
    )
    worker.step()
    assert [task.signature for task in worker.jobs[-1].order.tasks] == [second.signature.id]


def test_rolling_back_the_latest_route_gives_the_engine_before(worker):
    before = worker.store.current().engines[1].id
    assert before in worker.order(operations.rollback, signature=routes(worker)[1].signature.id)
    assert "the original" in worker.order(operations.rollback)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_route_goes_back_to_its_predecessor_and_then_to_the_original(worker, pinned):
    first, second = routes(worker)
    boxes = first.envelope.boxes
    newer = first.but(label="newer", envelope=first.envelope.but(boxes=(*boxes, boxes[-1])))
    hardware = worker.tuner.target.hardware
    worker.store.change(lambda current: current.publishing(newer, 0, [], hardware))
    if pinned:
        worker.order(operations.pin)
    for left in ([first, second], [second]):
        worker.order(operations.rollback, signature=first.signature.id)
        assert routes(worker) == left and served(worker) == (first in left, True)
        assert bool(worker.status()["pin"]) == pinned


def test_the_command_and_the_endpoint_name_the_signature(worker, monkeypatch):
    first, second = routes(worker)
    monkeypatch.setenv("SERVETUNE_HOME", str(worker.home))
    assert first.signature.id in CliRunner().invoke(app, ["status", "m"]).output
    monkeypatch.setattr(operations, "_workers", lambda _: [])  # nobody steps this one
    CliRunner().invoke(app, ["rollback", "m", "--signature", first.signature.id])
    assert routes(worker) == [second]
    assert answer("POST", f"/servetune/m/rollback?signature={first.signature.id}")[0] == 409
    assert answer("POST", f"/servetune/m/rollback?signature={second.signature.id}")[0] == 200
    assert served(worker) == (False, False)


def damage(folder, route):
    for path in folder.glob(f"**/files/{route.artifact.id}/*"):
        path.write_bytes(b"damaged")


def test_a_damaged_file_takes_only_its_route_out_of_service(worker, rig):
    first, second = routes(worker)
    damage(worker.home, first)
    assert served(rig("Text")) == served(worker) == (False, True) and routes(worker) == [second]


def test_a_damaged_file_in_an_archive_leaves_its_other_routes(worker, rig, tmp_path):
    make_archive(tmp_path / "served", "m", worker.handler_file, [])
    bake("m", tmp_path / "baked", tmp_path / "served", worker.home)
    damage(tmp_path / "baked", routes(worker)[0])
    fresh = rig("Text", home=tmp_path / "empty", files=tmp_path / "baked" / FOLDER)
    assert served(fresh) == (False, True)


@pytest.mark.parametrize("fault", ["load", "spot check"])
def test_a_route_that_fails_keeps_no_other_from_being_adopted(worker, rig, monkeypatch, fault):
    first, call = routes(worker)[0], LoadedRoute.__call__

    def faulty(loaded, inputs):
        if loaded.route != first:
            return call(loaded, inputs)
        if fault == "load":
            raise RuntimeError("no load")
        return [-output for output in call(loaded, inputs)]

    with monkeypatch.context() as patch:
        patch.setattr(LoadedRoute, "__call__", faulty)
        fresh = rig("Text")
        assert served(fresh) == (False, True) and "was not adopted" in fresh.status()["why"]
        live = fresh.tuner.states[0].live or fresh.tuner.states[1].live
        fresh.step()
        assert any(state.live is live for state in fresh.tuner.states)  # shadow checks go on
    fresh.order(operations.reload, others=[worker])
    assert served(fresh) == (True, True) and not fresh.tuner.adopter.problem


def test_a_purge_removes_a_signatures_routes_of_every_release(worker):
    first, second = routes(worker)
    current = worker.store.current().publishing(first.but(release="a 2"), 0, [], "a 2 on cpu")
    left = _without_routes(current, {first.signature.id})
    assert [engine.routes for engine in left.engines] == [(second,)] and left.serving()


def late_ban(engine, route):
    """From someone who has not yet seen that the engine is out of service."""
    faulty = {route.signature.id: route.id}
    return Ban(engine=engine.id, kind="withdrawn", reason="", time=time.time(), faulty=faulty)


def test_a_late_ban_takes_its_route_out_of_a_pinned_engine_too(worker):
    first, second = routes(worker)
    engine = worker.store.current().serving()
    worker.order(operations.pin)
    for route in (first, second):
        worker.store.ban(late_ban(engine, route))
    assert served(worker) == (False, False)


def test_a_late_ban_of_one_route_does_not_undo_the_rollback_of_another(worker):
    first, second = routes(worker)
    engine = worker.store.current().serving()
    worker.order(operations.rollback, signature=first.signature.id)
    worker.store.ban(late_ban(engine, second))
    bans = [ban for ban in worker.store.current().bans if ban.concerns(first.signature.id)]
    assert [(ban.kind, ban.artifacts) for ban in bans] == [("rollback", (first.artifact.id,))]
