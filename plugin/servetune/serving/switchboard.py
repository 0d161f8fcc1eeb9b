"""What a worker's interceptors share with its host, above all the request that is under way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from servetune.backends.runner import IN_REQUEST
from servetune.serving.faults import Faults
from servetune.serving.stopwatch import Lap, Stopwatch


@dataclass
class Request:
    announce: Callable[[str], None] | None = None
    """Told the id of an engine that has answered."""
    bypass: bool = False
    """Whether its calls go straight to the original, uncounted."""
    laps: list[Lap] | None = None
    """Set if it is timed."""
    speedup: float = 1.0
    """Of whoever answered. Each timed call has a copy of the request to hold it."""


class Switchboard:
    def __init__(self, serial: bool) -> None:
        self._serial = serial
        self.faults, self.stopwatch = Faults(), Stopwatch()
        self.off: str | None = None
        """Why every call goes straight to the original."""
        self.close_calls, self.on_gpu = 0.0, False
        self.take_turns = False
        """Whether each call must keep captures away itself, having no request that does."""
        self.wake: Callable[[], None] | None = None
        """Told of a call that the original is about to answer."""
        self.own: ContextVar[Request] = ContextVar("request")
        self.shared = Request()
        """For a call whose context has no request of its own."""

    @contextlib.contextmanager
    def request(
        self, announce: Callable[[str], None] | None = None, bypass: bool = False
    ) -> Iterator[None]:
        """The bounds of a request. On a GPU requests take turns, with each other and with captures.

        A serial host's request is the shared one, since its code may call from other threads:
        those inherit no context, or keep that of an earlier request.
        """
        with contextlib.ExitStack() as stack:
            if self.on_gpu:
                stack.enter_context(IN_REQUEST)
            laps = None if bypass else stack.enter_context(self.stopwatch.timing())
            request = Request(announce, bypass, laps)
            if self._serial:
                stack.callback(setattr, self, "shared", self.shared)
                self.shared = request
            else:
                stack.callback(self.own.reset, self.own.set(request))
            yield
