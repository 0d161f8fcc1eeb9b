"""Typed, checksummed and versioned JSON on top of `Blobs`."""

from __future__ import annotations

import contextlib
import hashlib
import re
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from servetune.errors import Damaged, StoreError
from servetune.store.blobs import Blobs

FORMAT = 1

_MARKER = "format.json"
_ENVELOPE = re.compile(rb'\{"format": ?(\d+)(?:, "sha256": "(\w+)", "body": (.*))?\}\s*', re.DOTALL)
_ATTEMPTS = 200
_MARKER_PATIENCE = 12

T = TypeVar("T", bound=BaseModel)


def encode(document: BaseModel) -> bytes:
    body = document.model_dump_json().encode()
    checksum = hashlib.sha256(body).hexdigest().encode()
    return b'{"format": %d, "sha256": "%s", "body": %s}\n' % (FORMAT, checksum, body)


def decode(kind: type[T], raw: bytes, key: str) -> T:
    _refuse_newer(raw)
    match = _ENVELOPE.fullmatch(raw)
    if not match or not match[3] or hashlib.sha256(match[3]).hexdigest().encode() != match[2]:
        raise Damaged(f"The stored file {key} is damaged.")
    try:
        return kind.model_validate_json(match[3])
    except ValidationError as error:
        raise Damaged(f"The stored file {key} is not a valid {kind.__name__}.") from error


def _refuse_newer(raw: bytes) -> None:
    found = re.search(rb'"format":\s*(\d+)', raw[:64])
    if found and int(found[1]) > FORMAT:
        raise StoreError(
            f"The store has format {int(found[1])} but this ServeTune knows only {FORMAT}, so it "
            "is left untouched. Upgrade ServeTune, or point SERVETUNE_HOME at another folder."
        )


class Documents:
    """Nothing is written to, or deleted from, a store of a newer format."""

    def __init__(self, blobs: Blobs, max_age: float = 0.0) -> None:
        self.blobs, self._max_age = blobs, max_age
        self._polled: dict[str, tuple[float, bytes | OSError | None]] = {}

    def poll(self, key: str, patience: int = 1) -> bytes | None:
        """What the key held, or the error that it gave, within `patience` times `max_age`."""
        if not self._max_age:
            return self.blobs.get(key)
        until, found = self._polled.get(key, (0.0, None))
        if time.monotonic() >= until:
            try:
                found = self.blobs.get(key)
            except OSError as error:
                found, patience = error, 1
            self._polled[key] = time.monotonic() + patience * self._max_age, found
        if isinstance(found, OSError):
            raise found.with_traceback(None)
        return found

    def changed(self, key: str) -> None:
        self._polled.pop(key, None)

    def check(self) -> None:
        """Raises StoreError if the store is newer than this code."""
        _refuse_newer(self.poll(_MARKER, _MARKER_PATIENCE) or b"")

    def writable(self) -> Blobs:
        """The blobs, once the store is known to be of this format. A new store is marked so."""
        raw = self.poll(_MARKER, _MARKER_PATIENCE)
        _refuse_newer(raw or b"")
        if not _ENVELOPE.fullmatch(raw or b""):
            self.blobs.put(_MARKER, b'{"format": %d}\n' % FORMAT)
            self.changed(_MARKER)
        return self.blobs

    def read(self, key: str, kind: type[T]) -> T | None:
        """None if the document is missing or damaged: for those that their owner rewrites."""
        raw = self.blobs.get(key)
        try:
            return None if raw is None else decode(kind, raw, key)
        except Damaged:
            return None

    def write(self, key: str, document: BaseModel) -> None:
        self.writable().put(key, encode(document))


class Register(Generic[T]):
    """One document that many may change, by compare-and-swap.

    A copy of each version is kept beside it, and stands in if the document is damaged.
    """

    def __init__(self, documents: Documents, key: str, kind: type[T]) -> None:
        self._documents, self._key, self._kind = documents, key, kind
        self._cached: tuple[bytes, T] | None = None

    def read(self) -> T | None:
        """None if there is none. Raises Damaged if the copy is of no help either."""
        return self._decode(self._documents.poll(self._key))

    def update(self, change: Callable[[T | None], T], *, repair: bool = False) -> T:
        """Replace the document by `change` of it, which may be called again, or raise.

        With `repair`, a document that is damaged beyond its copy counts as missing.
        """
        for _ in range(_ATTEMPTS):
            raw = self._documents.blobs.get(self._key)
            try:
                before = self._decode(raw)
            except Damaged:
                if not repair:
                    raise
                before = None
            after = change(before)
            data = encode(after)
            blobs = self._documents.writable()
            if data == raw or blobs.swap(self._key, raw, data):
                self._documents.changed(self._key)
                with contextlib.suppress(OSError):
                    blobs.put(f"{self._key}.copy", data)
                return after
        raise StoreError(f"The stored file {self._key} keeps changing. Try again.")

    def _decode(self, raw: bytes | None) -> T | None:
        if raw is None:
            return None
        cached = self._cached
        if cached and cached[0] == raw:
            return cached[1]
        try:
            document = decode(self._kind, raw, self._key)
        except Damaged:
            copy = self._documents.blobs.get(f"{self._key}.copy")
            return decode(self._kind, copy or b"", self._key)
        self._cached = raw, document
        return document
