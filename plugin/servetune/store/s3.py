"""A store in an S3 bucket, or in anything that speaks its protocol with conditional writes."""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from servetune.errors import StoreError, Unreachable, one_line
from servetune.store.blobs import Blobs, Stored, read_all

_MISSING = ("404", "NoSuchKey")
_LOST_THE_RACE = ("PreconditionFailed", "ConditionalRequestConflict", *_MISSING)
_NOT_OFFERED = ("AccessDenied", "NotImplemented", "MethodNotAllowed")
_REMEMBERED = 64  # documents, so that reading an unchanged one moves no body
PROBE = ".probe"


class S3Blobs(Blobs):
    """Credentials, region and endpoint are boto3's usual ones."""

    remote = True

    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket, _, root = url.removeprefix("s3://").partition("/")
        self._root = f"{root}/" if root else ""
        self._lock = threading.Lock()
        self._made: Any = None
        self._known: dict[str, tuple[str, bytes]] = {}
        self._conditional = False

    def _connect(self) -> Any:
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise StoreError(
                f"The store {self._url} needs boto3. Install ServeTune with its s3 extra."
            ) from None
        config = Config(
            connect_timeout=3,
            read_timeout=20,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=16,
            # Every file has a checksum of ours, and many servers reject S3's newer ones.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return boto3.Session().client("s3", config=config)

    @contextlib.contextmanager
    def _client(self, *expected: str) -> Iterator[Any]:
        """An error with one of the `expected` codes ends the block quietly."""
        try:
            with self._lock:
                self._made = self._made or self._connect()
            yield self._made
        except StoreError:
            raise
        except Exception as error:
            # botocore's timeouts, and its faults of TLS and proxies, are OSErrors with no number.
            if isinstance(error, OSError) and error.errno:
                raise
            if _code(error) not in expected:
                raise Unreachable(f"{self._url} cannot be used: {one_line(error)}") from error

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._root + key}

    def _get(self, key: str) -> tuple[str, bytes] | None:
        """The ETag and the bytes."""
        known = self._known.get(key)
        with self._client(*_MISSING) as client:
            unless = {"IfNoneMatch": known[0]} if known else {}
            try:
                reply = client.get_object(**self._at(key), **unless)
            except client.exceptions.ClientError as error:
                if _code(error) == "304":
                    return known
                raise
            found = reply["ETag"], reply["Body"].read()
            if key.endswith(".json"):
                if len(self._known) >= _REMEMBERED:
                    self._known.clear()
                self._known[key] = found
            return found
        return None

    def get(self, key: str) -> bytes | None:
        found = self._get(key)
        return found[1] if found else None

    def put(self, key: str, data: bytes) -> None:
        with self._client() as client:
            client.put_object(**self._at(key), Body=data)

    def _put_if(self, key: str, tag: str | None, data: bytes) -> bool:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        mark = {"write": uuid.uuid4().hex}
        with self._client(*_LOST_THE_RACE) as client:
            try:
                client.put_object(**self._at(key), Body=data, Metadata=mark, **condition)
            except client.exceptions.ClientError as error:
                # If a reply was lost, boto3's second try loses the race to its own first.
                if not error.response.get("ResponseMetadata", {}).get("RetryAttempts"):
                    raise
                if mark["write"] not in client.head_object(**self._at(key))["Metadata"].values():
                    raise
            return True
        return False

    def swap(self, key: str, expected: bytes | None, data: bytes) -> bool:
        if not self._conditional:
            self.put(PROBE, b"probe")
            if any(self._put_if(PROBE, tag, b"probe") for tag in (None, f'"{"0" * 32}"')):
                raise StoreError(
                    f"The server of {self._url} ignores conditional writes, so two builders could "
                    "overwrite each other. Use one that honours If-Match on PUT. Google Cloud "
                    "Storage does not: there, use a shared folder, such as one on Filestore."
                )
            self._conditional = True
        tag, found = self._get(key) or (None, None)
        return found == expected and self._put_if(key, tag, data)

    def _list(self, prefix: str, listing: str = "list_objects_v2", **options: str) -> Any:
        """All its pages as one."""
        with self._client() as client:
            at = {"Bucket": self._bucket, "Prefix": f"{self._root}{prefix}/"}
            return client.get_paginator(listing).paginate(**at, **options).build_full_result()

    def names(self, prefix: str) -> list[str]:
        found = self._list(prefix, Delimiter="/")
        paths = [item["Key"] for item in found.get("Contents", ())]
        paths += [item["Prefix"].rstrip("/") for item in found.get("CommonPrefixes", ())]
        return [name for path in paths if (name := path.rpartition("/")[2])]

    def walk(self, prefix: str) -> list[Stored]:
        return [
            Stored(item["Key"][len(self._root) :], item["Size"], item["LastModified"].timestamp())
            for item in self._list(prefix).get("Contents", ())
            if not item["Key"].endswith("/")
        ]

    def delete(self, key: str) -> None:
        with self._client(*_MISSING) as client:
            client.delete_object(**self._at(key))

    def upload(self, key: str, source: Path) -> None:
        with self._client() as client:
            client.upload_file(str(source), **self._at(key))

    def download(self, key: str, target: Path) -> None:
        with self._client(*_MISSING) as client:
            client.download_file(**self._at(key), Filename=str(target))

    def sweep(self) -> None:
        """Unfinished multipart uploads are for the bucket's lifecycle rule to remove."""

    def shred(self, prefix: str) -> None:
        """A bucket with versioning keeps all that was ever written."""

        def delete(version: dict[str, Any]) -> None:
            with self._client(*_MISSING, "NoSuchVersion") as client:
                at = {name: version[name] for name in ("Key", "VersionId")}
                client.delete_object(Bucket=self._bucket, **at)

        old: list[dict[str, Any]] = []
        try:
            found = self._list(prefix, "list_object_versions")
            old = [version for version in found.get("Versions", ()) if not version["IsLatest"]]
            # The markers go last: without its marker, an old version would be back.
            for versions in (old, found.get("DeleteMarkers", ())):
                list(read_all(self, delete, versions))
        except Unreachable as error:
            if _code(error.__cause__) not in _NOT_OFFERED:
                raise
            if old or self._keeps_versions():
                raise StoreError(
                    f"{self._url} keeps old versions of deleted samples, and refused to delete "
                    f"them ({_code(error.__cause__)}). Allow s3:ListBucketVersions and "
                    "s3:DeleteObjectVersion, lift any object lock, and purge again."
                ) from error

    def _keeps_versions(self) -> bool:
        """Asked in a way that needs no further permission."""
        with self._client() as client:
            return "VersionId" in client.put_object(**self._at(PROBE), Body=b"probe")


def _code(error: BaseException | None) -> object:
    return (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
