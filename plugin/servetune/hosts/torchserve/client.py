"""A small HTTP client for a TorchServe on this machine."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPMessage
from typing import Any

HOST = "127.0.0.1"
HEADER = "X-ServeTune-Engine"
TIMING_HEADER, TIMING_VARIABLE = "Server-Timing", "SERVETUNE_SERVER_TIMING"
"""Replies have the header where the server has the variable set to 1."""


@dataclass(frozen=True)
class Reply:
    """An answer and its round-trip time. Status 0 means that none came; the body says why."""

    status: int
    headers: HTTPMessage
    body: bytes
    seconds: float

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.body)


class Client(threading.local):
    """One kept-alive connection per thread. It never retries, so no failure is hidden."""

    def __init__(self, port: int, token: str | None = None) -> None:
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self._connection = _Connection(HOST, port, timeout=300)

    def request(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        """Send bytes as they are, a string as UTF-8 text, and anything else as JSON."""
        sent = dict(self._headers)
        if isinstance(body, str):
            body, sent["content-type"] = body.encode(), "text/plain"
        elif isinstance(body, (bytes, bytearray)):
            sent["content-type"] = "application/octet-stream"
        elif body is not None:
            body, sent["content-type"] = json.dumps(body).encode(), "application/json"
        sent.update((name.lower(), value) for name, value in (headers or {}).items())

        start = time.perf_counter()
        try:
            self._connection.request(method, path, body, sent)
            response = self._connection.getresponse()
            answer = response.read()
        except (OSError, HTTPException) as error:
            self._connection.close()
            return Reply(0, HTTPMessage(), repr(error).encode(), time.perf_counter() - start)
        return Reply(response.status, response.headers, answer, time.perf_counter() - start)


class _Connection(HTTPConnection):
    """Closes when its thread, or its client, is gone."""

    def __del__(self) -> None:
        self.close()
