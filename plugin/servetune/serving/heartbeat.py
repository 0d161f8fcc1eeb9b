"""A worker's heartbeat: what it says of the calls, and when it is written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from servetune.serving.interceptor import Interceptor
from servetune.serving.recorder import Recorder
from servetune.store.records import Heartbeat
from servetune.store.store import ModelStore

_UNCHANGED_EVERY = 10.0
_URGENT = ("target", "engine", "reloads", "followed", "purges", "problem")


class HeartbeatWriter:
    def __init__(self, first: Heartbeat) -> None:
        self._written = first

    def write(self, beat: Heartbeat, model: ModelStore) -> None:
        """What an operator waits for is written at once, and counters at the store's pace."""
        written = self._written
        urgent = any(getattr(beat, name) != getattr(written, name) for name in _URGENT)
        changed = beat.but(seen=written.seen) != written
        pause = model.store.pace.beat if changed else _UNCHANGED_EVERY
        if urgent or abs(beat.seen - written.seen) >= pause:
            self._written = beat
            model.beat(beat)


def _passed(interceptors: Sequence[Interceptor]) -> Counter[str]:
    return sum((Counter(dict(i.passed)) for i in interceptors), Counter())


def counted(beat: Heartbeat, interceptors: Sequence[Interceptor]) -> Heartbeat:
    """The heartbeat, with who has answered the calls so far."""
    states = [state for i in interceptors for state in list(i.states.values())]
    passed = _passed(interceptors)
    return beat.but(
        calls=passed.total() + sum(state.calls for state in states),
        engine_calls=sum(state.engine_calls for state in states),
        fallbacks=dict(sum((Counter(dict(state.fallbacks)) for state in states), passed)),
    )


def obstacle(
    interceptors: Sequence[Interceptor], recorders: Iterable[Recorder], calls: int
) -> str | None:
    """Why no engine can answer most of the `calls`, however long one waits."""
    lasting = [i.watch.lasting for i in interceptors]
    if lasting and all(lasting):
        return lasting[0]
    blocked = _passed(interceptors)
    for recorder in recorders:
        if recorder.obstacle:
            blocked[recorder.obstacle] += recorder.state.calls
    return blocked.most_common(1)[0][0] if blocked.total() > calls / 2 else None
