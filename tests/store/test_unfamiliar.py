"""Documents that a later release wrote: whole, but with values or fields that are not known."""

import hashlib
import json
from pathlib import Path

import pytest

from servetune.control import operations
from servetune.errors import StoreError
from servetune.machine import Process
from servetune.store.collect import collect
from servetune.store.records import Lease

CHANGES = {
    "ledger value": lambda ledger: ledger["builds"][0].update(outcome="novel"),
    "ledger field": lambda ledger: next(iter(ledger["attempts"].values())).update(novel=1),
    "current value": lambda current: current["bans"].append(
        {"engine": "e", "kind": "novel", "reason": "", "time": 0}
    ),
    "current field": lambda current: current.update(novel=1),
    "current guard": lambda current: current["engines"][0]["routes"][0]["envelope"].update(novel=1),
    "lease value": lambda lease: lease.update(stage={"novel": 1}),
    "lease field": lambda lease: lease["process"].update(novel=1),
}


def rewrite(worker, change):
    """As a later release would: the document and its copy, with the right checksum."""
    path = worker.home / worker.store.prefix / f"{change.split()[0]}.json"
    document = json.loads(path.read_bytes())["body"]
    CHANGES[change](document)
    body = json.dumps(document).encode()
    checksum = hashlib.sha256(body).hexdigest().encode()
    raw = b'{"format": 1, "sha256": "%s", "body": %s}\n' % (checksum, body)
    for each in (path, Path(f"{path}.copy")):
        each.write_bytes(raw)
    return path, raw


@pytest.mark.parametrize("change", CHANGES)
def test_an_unfamiliar_document_is_left_as_it_is_and_the_engine_serves_on(tuned, change):
    worker = tuned()
    engine, store = worker.check(), worker.store
    files = store.artifacts()
    path, raw = rewrite(worker, change)
    lease = Lease(process=Process.current(), seen=0, token="t", trigger="test")
    write = {
        "ledger": lambda: store.record(lambda ledger: ledger.noting("hello")),
        "current": lambda: store.change(lambda current: current.but(reloads=1), repair=True),
        "lease": lambda: store.hold(lease),
    }[path.stem]
    for refused in (write, lambda: worker.order(operations.rebuild)):
        with pytest.raises(StoreError, match="does not know"):
            refused()
    store.note("hello")
    collect(worker.tuner.model, worker.tuner.settings.model_copy(update={"disk_budget": 1}))
    worker.send(2)
    assert worker.check() == engine != "original" and not worker.jobs
    assert path.name in worker.status()["why"] and "Upgrade" in worker.status()["why"]
    assert path.read_bytes() == raw and store.artifacts() == files


@pytest.mark.parametrize("change", ["ledger value", "current field", "current guard"])
def test_a_new_worker_adopts_an_engine_unless_its_route_is_unfamiliar(tuned, change):
    rewrite(tuned(), change)
    assert (tuned().check() == "original") == (change == "current guard")


def test_purge_deletes_the_samples_and_says_what_it_could_not_read(tuned):
    worker = tuned()
    path, raw = rewrite(worker, "ledger value")
    with pytest.raises(StoreError, match="samples are deleted, but more may remain"):
        worker.order(operations.purge)
    assert path.read_bytes() == raw and not list(worker.home.rglob("*.safetensors"))
