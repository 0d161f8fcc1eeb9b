"""Clients that never stop, and compare every answer with the original's."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import safetensors.torch
import torch

from benchmarks.soak.model import signals
from servetune.accuracy.evidence import Evidence
from servetune.accuracy.rules import Answer, Rule
from servetune.hosts.torchserve.server import TorchServe

CLIENTS = 4
_GAP = 0.04
_RULES = [Rule(name="logits", kind="scores")]


class Load:
    """Change `lengths` and `loudness` to change the traffic."""

    def __init__(self, server: TorchServe, original: torch.nn.Module) -> None:
        self._server, self._original = server, original
        self.lengths, self.loudness = (30, 34), 1.0
        self.light: Callable[[], bool] = lambda: False
        """While it is true, the clients send a tenth as much."""
        self.sent = 0
        self.failures: list[str] = []
        self.evidence = Evidence()
        self.engines: Counter[str] = Counter()
        self.latest: deque[str] = deque(maxlen=50)
        """Who gave the latest answers."""
        self._lock = threading.Lock()
        self._stop = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._stop.clear()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._client, self.sent + n) for n in range(CLIENTS)]
            try:
                yield
            finally:
                self._stop.set()
            for client in clients:
                client.result()

    def _client(self, seed: int) -> None:
        draw = torch.Generator().manual_seed(seed)
        gap = _GAP
        while not self._stop.wait(gap - time.monotonic() % gap):  # together, so in one batch
            gap = 10 * _GAP if self.light() else _GAP
            length = int(torch.randint(*self.lengths, (), generator=draw))
            signal = self.loudness * signals(2, length, draw)[0]
            reply = self._server.predict("soak", safetensors.torch.save({"signal": signal}))
            with torch.no_grad():
                expected = self._original(signal).numpy()
            with self._lock:
                self.sent += 1
                if reply.status != 200:
                    self.failures.append(f"{reply.status}: {reply.text[:200]}")
                    continue
                found = safetensors.torch.load(reply.body)["output"].numpy()
                self.evidence.add(_RULES, Answer([expected]), [found])
                self.latest.append(reply.headers["X-ServeTune-Engine"])
                self.engines[self.latest[-1]] += 1
