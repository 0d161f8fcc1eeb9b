"""What every store must do: the same tests on a folder and on a real S3 server."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from servetune.errors import Conflict, Damaged, StoreError
from servetune.machine import Process
from servetune.store.records import Lease
from servetune.store.store import Store

RACERS = 6


def target(home):
    return Store(home).model("m").target("t")


def racing(home, action):
    """Each racer has a connection of its own, and all start together."""
    barrier = Barrier(RACERS)

    def race(number):
        own = target(home)
        own.current()
        barrier.wait()
        return action(own, number)

    with ThreadPoolExecutor(RACERS) as pool:
        return list(pool.map(race, range(RACERS)))


def test_keys_are_written_listed_and_deleted(home):
    blobs = Store(home).documents.blobs
    assert blobs.get("a/b") is None and blobs.names("a") == blobs.walk("a") == []
    for key in ("a/b", "a/c/d", "ab/e"):
        blobs.put(key, key.encode())
    assert blobs.get("a/c/d") == b"a/c/d" and sorted(blobs.names("a")) == ["b", "c"]
    assert sorted((s.key, s.size) for s in blobs.walk("a")) == [("a/b", 3), ("a/c/d", 5)]
    blobs.delete("a/b")
    blobs.delete("a/b")
    assert blobs.get("a/b") is None
    blobs.clear("a")
    assert blobs.walk("a") == [] and blobs.get("ab/e")


def test_a_swap_needs_the_bytes_that_are_there(home):
    blobs = Store(home).documents.blobs
    assert not blobs.swap("k.json", b"0", b"1")
    assert blobs.swap("k.json", None, b"1") and not blobs.swap("k.json", None, b"2")
    assert not blobs.swap("k.json", b"0", b"2") and blobs.swap("k.json", b"1", b"2")
    assert blobs.get("k.json") == b"2"


def test_racing_publishers_lose_no_change(home):
    def publish(own, _):
        return [own.change(lambda now: now.but(reloads=now.reloads + 1)).number for _ in range(8)]

    numbers = [number for own in racing(home, publish) for number in own]
    assert sorted(numbers) == list(range(1, 8 * RACERS + 1))
    assert target(home).current().reloads == 8 * RACERS


@pytest.mark.parametrize("home", ["s3"], indirect=True)
def test_a_change_whose_reply_is_lost_is_made_once(home):
    store = target(home)
    store.change(lambda now: now.but(reloads=1))
    events = store.documents.blobs._made.meta.events
    events.register_first(
        "needs-retry.s3.PutObject", lambda attempts, **_: 0 if attempts == 1 else None
    )
    store.change(lambda now: now.but(reloads=now.reloads + 1))
    assert target(home).current().reloads == 2


def test_one_of_racing_builders_gets_the_lease(home):
    def take(own, number):
        try:
            own.hold(Lease(process=Process.current(), seen=0, token=str(number), trigger="test"))
        except Conflict:
            return None
        return str(number)

    assert [token for token in racing(home, take) if token] == [target(home).builder().token]


def test_files_come_back_verified(home, tmp_path):
    (folder := tmp_path / "engine").mkdir()
    (folder / "engine").write_bytes(content := uuid.uuid4().bytes * 2**20)
    store = target(home)
    artifact = store.put_artifact(folder)
    fetched = store.fetch(artifact) / "engine"
    assert fetched.read_bytes() == content
    fetched.write_bytes(b"damaged")
    if store.documents.blobs.remote:
        assert (store.fetch(artifact) / "engine").read_bytes() == content
        fetched.unlink()
        store.documents.blobs.put(f"{store.prefix}/files/{artifact.id}/engine", b"damaged")
    with pytest.raises(Damaged):
        store.fetch(artifact)


def test_a_damaged_document_is_read_from_its_copy(home):
    store = target(home)
    store.change(lambda current: current.but(pin="original"))
    store.documents.blobs.put(f"{store.prefix}/current.json", b'{"format": 1, "sha')
    assert target(home).current().pin == "original"


def test_a_newer_format_is_left_untouched(home):
    blobs = Store(home).documents.blobs
    blobs.put("format.json", b'{"format": 99}')
    with pytest.raises(StoreError, match="format 99"):
        target(home).change(lambda current: current.but(pin="original"))
    assert blobs.walk("models") == [] and blobs.get("format.json") == b'{"format": 99}'


@pytest.mark.parametrize("name", ["..", "a/b", "100% ü", "a.b"])
def test_a_models_name_stays_a_name(home, name):
    Store(home).model(name).target("t").note("hello")
    assert Store(home).models() == [name]
