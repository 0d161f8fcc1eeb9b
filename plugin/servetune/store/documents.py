"""Typed, checksummed and versioned JSON on top of `Blobs`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
import time
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from servetune.errors import Damaged, StoreError, Unfamiliar
from servetune.store.blobs import Blobs

FORMAT = 1

_MARKER = "format.json"
_ENVELOPE = re.compile(rb'\{"format": ?(\d+)(?:, "sha256": "(\w+)", "body": (.*))?\}\s*', re.DOTALL)
_UNKNOWN_FIELD = ("extra_forbidden", "unexpected_keyword_argument")
_ATTEMPTS = 200
_MARKER_PATIENCE = 12

T = TypeVar("T", bound=BaseModel)


def encode(document: BaseModel) -> bytes:
    body = document.model_dump_json().encode()
    checksum = hashlib.sha256(body).hexdigest().encode()
    return b'{"format": %d, "sha256": "%s", "body": %s}\n' % (FORMAT, checksum, body)


def decode(kind: type[T], raw: bytes, key: str, vital: Collection[str] | None = ()) -> T:
    """Raises Damaged, or Unfamiliar for an unknown value, or an unknown field in a `vital` one.

    Other unknown fields are left out. With None, all are vital.
    """
    _refuse_newer(raw)
    match = _ENVELOPE.fullmatch(raw)
    if not match or not match[3] or hashlib.sha256(match[3]).hexdigest().encode() != match[2]:
        raise Damaged(f"The stored file {key} is damaged.")
    try:
        return kind.model_validate_json(match[3], extra="forbid")
    except ValidationError as error:
        for fault in error.errors():
            what, place = "field" if fault["type"] in _UNKNOWN_FIELD else "value", fault["loc"]
            if what == "value" or vital is None or place[0] in vital:
                raise Unfamiliar(
                    f"The stored file {key} has a {what} that this ServeTune does not know "
                    f"({'.'.join(map(str, place))}), so it is left untouched. Upgrade to the "
                    "release that wrote it."
                ) from None
    return kind.model_validate_json(match[3])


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

    def changed(self, key: str | None = None) -> None:
        """Have the next poll of a key, or of every key, ask the store."""
        for each in [key] if key else list(self._polled):
            self._polled.pop(each, None)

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
        """None if the document cannot be read: for those that their owner rewrites."""
        with contextlib.suppress(Damaged, Unfamiliar):
            return decode(kind, self.blobs.get(key) or b"", key)
        return None

    def write(self, key: str, document: BaseModel) -> None:
        self.writable().put(key, encode(document))


class Register(Generic[T]):
    """One document that many may change, by compare-and-swap.

    A copy of each version is kept beside it, and stands in if the document is damaged.
    One that holds anything unknown is never changed.
    """

    def __init__(
        self, documents: Documents, key: str, kind: type[T], vital: tuple[str, ...] = ()
    ) -> None:
        """`vital` names the fields that are of no use unless all inside them is known."""
        self._documents, self._key, self._vital = documents, key, vital
        self._parse = functools.lru_cache(maxsize=2)(functools.partial(decode, kind, key=key))

    def read(self, *, whole: bool = False) -> T | None:
        """None if there is none. Raises Damaged if the copy is of no help either.

        Raises Unfamiliar for an unknown value, and with `whole` for any unknown field.
        """
        return self._decode(self._documents.poll(self._key), whole)

    def update(self, change: Callable[[T | None], T], *, repair: bool = False) -> T:
        """Replace the document by `change` of it, which may be called again, or raise.

        With `repair`, a document that is damaged beyond its copy counts as missing.
        """
        for _ in range(_ATTEMPTS):
            raw = self._documents.blobs.get(self._key)
            try:
                before = self._decode(raw, whole=True)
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

    def _decode(self, raw: bytes | None, whole: bool) -> T | None:
        if raw is None:
            return None
        vital = None if whole else self._vital
        try:
            return self._parse(raw, vital=vital)
        except Damaged:
            return self._parse(self._documents.blobs.get(f"{self._key}.copy") or b"", vital=vital)
