"""The private server, and the copies of the user's archive that it serves."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Any

from servetune.control.status import model_status
from servetune.control.trying.bodies import Body
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archive_forms import Member
from servetune.hosts.torchserve.archives import unwrap_archive, wrap_archive
from servetune.hosts.torchserve.client import TIMING_VARIABLE, Reply
from servetune.hosts.torchserve.server import TorchServe

PLAIN, WRAPPED, TUNED = "unwrapped", "wrapped", "baked"

_PRIVATE = {"store": None, "builder": None}
_PROPERTIES = {
    "max_request_size": str(2**31 - 1),
    "max_response_size": str(2**31 - 1),
    "job_queue_size": "2048",
}


class Bench:
    """Whatever store and builder the archive names, its copies use only `folder`."""

    def __init__(self, archive: Path, overrides: Mapping[str, object], folder: Path) -> None:
        self._archive, self._overrides = archive, overrides
        self.home, self._store = folder / "store", folder / "model_store"
        env = {"SERVETUNE_HOME": str(self.home), TIMING_VARIABLE: "1"}
        self.server = TorchServe(self._store, workdir=folder, env=env, properties=_PROPERTIES)
        self._store.mkdir()

    def write_plain(self, name: str, serving: Mapping[str, int]) -> None:
        """`serving` has keys of TorchServe's own model config."""
        unwrap_archive(self._archive, self._store / name, serving)

    def write_wrapped(
        self,
        name: str,
        settings: Mapping[str, object],
        serving: Mapping[str, int],
        baked: Mapping[str, Member],
    ) -> None:
        given = {key.removeprefix("servetune."): value for key, value in self._overrides.items()}
        overrides = {**given, **settings, **_PRIVATE}
        wrap_archive(self._archive, self._store / name, overrides, baked, serving)

    @contextmanager
    def serving(self, *names: str) -> Iterator[None]:
        """Copies that have been written. They are deleted afterwards."""
        try:
            self.server.register_all({name: name for name in names})
            yield
        except ServeTuneError:
            self._remove(names)
            raise
        self._remove(names)

    def _remove(self, names: Sequence[str]) -> None:
        for name in names:
            self.server.manage("DELETE", f"/models/{name}")
            shutil.rmtree(self._store / name, ignore_errors=True)

    def ask(self, name: str, body: Body) -> Reply:
        return self.server.predict(name, body.content, {"content-type": body.kind})

    def together(
        self, name: str, bodies: Sequence[Body], clients: int
    ) -> tuple[list[Reply], float]:
        """The replies in order, and the seconds for all. A client sends once it is answered."""
        started, ended = time.perf_counter(), Event()
        if clients == 1:
            return [self.ask(name, body) for body in bodies], time.perf_counter() - started
        waiting, replies = iter(list(enumerate(bodies))), dict[int, Reply]()

        def client(_: int) -> None:
            for at, body in waiting:
                if ended.is_set():
                    return
                replies[at] = self.ask(name, body)

        pool = ThreadPoolExecutor(clients)
        try:
            list(pool.map(client, range(clients)))
        finally:  # On Ctrl-C the calls end with the server, so they are not waited for.
            ended.set()
            pool.shutdown(wait=False)
        return [replies[at] for at in range(len(bodies))], time.perf_counter() - started

    def status(self, name: str) -> dict[str, Any]:
        """Empty until a worker has reported."""
        try:
            return model_status(name, self.home)
        except ServeTuneError:
            return {}
