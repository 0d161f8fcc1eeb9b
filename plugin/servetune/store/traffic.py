"""The recorded traffic of one signature."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from servetune.store.blobs import read_all
from servetune.store.documents import Documents
from servetune.traffic.counts import ShapeCounts
from servetune.traffic.reservoir import Entry
from servetune.traffic.signature import Signature
from servetune.versions import zip_equal


class TrafficStore:
    def __init__(self, documents: Documents, prefix: str) -> None:
        self._documents, self.prefix = documents, prefix
        self._parsed: dict[str, Entry | None] = {}

    def signature(self) -> Signature | None:
        return self._documents.read(f"{self.prefix}/signature.json", Signature)

    def put_signature(self, signature: Signature) -> None:
        if self.signature() is None:
            self._documents.write(f"{self.prefix}/signature.json", signature)

    def entries(self) -> list[Entry]:
        known = self._parsed
        names = self._documents.blobs.names(f"{self.prefix}/samples")
        self._parsed = {name: known.get(name) or Entry.parse(name) for name in names}
        return list(filter(None, self._parsed.values()))

    def sample(self, entry: Entry) -> bytes | None:
        return self._documents.blobs.get(f"{self.prefix}/samples/{entry.name}")

    def samples(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, bytes | None]]:
        return zip_equal(entries, read_all(self._documents.blobs, self.sample, entries))

    def put_sample(self, entry: Entry, data: bytes) -> None:
        self._documents.writable().put(f"{self.prefix}/samples/{entry.name}", data)

    def delete(self, entries: Iterable[Entry]) -> None:
        blobs = self._documents.writable()
        for entry in entries:
            blobs.delete(f"{self.prefix}/samples/{entry.name}")

    def erase(self, until: float) -> int:
        """Delete all but the samples from after `until`, and say how many samples that was."""
        blobs, entries = self._documents.writable(), self.entries()
        old = [f"{self.prefix}/samples/{entry.name}" for entry in entries if entry.time <= until]
        keys = old if len(old) < len(entries) else [each.key for each in blobs.walk(self.prefix)]
        list(read_all(blobs, blobs.delete, keys))
        return len(old)

    def counts(self) -> dict[str, ShapeCounts]:
        """By worker."""
        names = self._documents.blobs.names(f"{self.prefix}/shapes")
        found = {n: self._documents.read(f"{self.prefix}/shapes/{n}", ShapeCounts) for n in names}
        return {name.removesuffix(".json"): counts for name, counts in found.items() if counts}

    def put_counts(self, worker: str, counts: ShapeCounts) -> None:
        self._documents.write(f"{self.prefix}/shapes/{worker}.json", counts)

    def delete_counts(self, worker: str) -> None:
        self._documents.writable().delete(f"{self.prefix}/shapes/{worker}.json")
