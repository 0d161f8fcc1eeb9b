"""The server's settings with the most throughput within a latency: a climb, one knob at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

LARGEST_BATCH = 64

_WORTH = 1.05  # times the throughput, to move; less is noise
_MOST_TRIALS = 14
_MOST_GPU_WORKERS = 4  # for each GPU
_DELAYS = 1, 5, 20


class Server(NamedTuple):
    workers: int
    threads: int
    batch_size: int = 1
    max_batch_delay: int = _DELAYS[0]

    @property
    def config(self) -> dict[str, int]:
        """In the words of TorchServe's model config."""
        workers = {"minWorkers": self.workers, "maxWorkers": self.workers}
        return workers | {"batchSize": self.batch_size, "maxBatchDelay": self.max_batch_delay}

    def __str__(self) -> str:
        counts = ((self.workers, "worker"), (self.threads, "thread"))
        said = " of ".join(f"{count} {word}{'s' * (count != 1)}" for count, word in counts)
        if self.batch_size == 1:
            return f"{said}, no batching"
        return f"{said}, batches of {self.batch_size} within {self.max_batch_delay} ms"


class Result(NamedTuple):
    per_second: float
    p99_ms: float
    sound: bool = True
    """Whether every request was answered."""


class Space(NamedTuple):
    clients: int
    cores: int
    gpus: int
    most_workers: int
    """That fit the memory."""
    batching: bool
    p99_ms: float | None

    def meets(self, result: Result) -> bool:
        return result.sound and (self.p99_ms is None or result.p99_ms <= self.p99_ms)

    def with_workers(self, workers: int, like: Server | None = None) -> Server:
        """They share the cores, and the clients."""
        most = min(self.cores, _MOST_GPU_WORKERS * self.gpus) if self.gpus else self.cores
        workers = max(1, min(workers, most, self.most_workers, self.clients))
        server = Server(workers, 1 if self.gpus else max(1, self.cores // workers))
        return self.with_batch(server, like.batch_size, like.max_batch_delay) if like else server

    def with_batch(self, server: Server, size: int, delay: int) -> Server:
        most = min(LARGEST_BATCH, -(-self.clients // server.workers)) if self.batching else 1
        size = max(1, min(size, most))
        return server._replace(batch_size=size, max_batch_delay=delay if size > 1 else _DELAYS[0])

    def first(self) -> Server:
        """A CPU does best with a worker on each core, and a GPU with batches."""
        if self.gpus:
            return self.with_batch(self.with_workers(2 * self.gpus), self.clients, _DELAYS[0])
        return self.with_workers(self.cores)

    def around(self, server: Server) -> Iterator[Server]:
        size, delay = server.batch_size, server.max_batch_delay
        yield self.with_batch(server, 4 if size == 1 else 2 * size, delay)
        yield self.with_workers(2 * server.workers, server)
        yield self.with_workers(server.workers // 2, server)
        yield self.with_batch(server, size // 2, delay)
        yield server._replace(threads=max(1, server.threads // 2))
        yield self.with_batch(server, size, next((d for d in _DELAYS if d > delay), delay))


def climb(space: Space, measure: Callable[[Server], Result]) -> tuple[Server, dict[Server, Result]]:
    """The best that was found, and all that were tried. Short of the latency, the nearest to it."""

    def beats(one: Result, other: Result) -> bool:
        if (one.sound, space.meets(one)) != (other.sound, space.meets(other)):
            return (one.sound, space.meets(one)) > (other.sound, space.meets(other))
        if space.meets(one):
            return one.per_second > _WORTH * other.per_second
        return one.p99_ms < other.p99_ms

    best = space.first()
    tried = {best: measure(best)}
    while len(tried) < _MOST_TRIALS:
        server = next((near for near in space.around(best) if near not in tried), None)
        if server is None:
            break
        tried[server] = measure(server)
        if beats(tried[server], tried[best]):
            best = server
    return best, tried
