"""Targets as release 0.1.0 stored them: the backend's release is in the id, and nowhere else."""

from servetune.data import digest
from servetune.store.documents import decode, encode
from servetune.store.manifests import Current
from servetune.store.records import Ledger


def as_released(worker, baked=None):
    """Rewrite the target of a worker that has no nested code, in its store or in a baked folder."""
    tuner, target = worker.tuner, worker.tuner.target
    hardware = f"{target.hardware.partition(' on ')[0].split(', ')[0]} on "
    hardware += target.hardware.partition(" on ")[2]
    folder = baked / target.id if baked else worker.home / target.store.prefix
    folder = folder.rename(
        folder.with_name(digest(target.fingerprint, hardware, tuner.settings.gated_under()))
    )
    for path in folder.glob("current.json"):
        current = decode(Current, path.read_bytes(), path.name)
        engines = [
            e.but(routes=tuple(r.but(release="") for r in e.routes)) for e in current.engines
        ]
        path.write_bytes(encode(current.but(engines=tuple(engines))))
    for path in folder.glob("ledger.json"):
        path.write_bytes(encode(decode(Ledger, path.read_bytes(), path.name).but(hardware="")))
    tuner.model.forget(tuner.heartbeat)
