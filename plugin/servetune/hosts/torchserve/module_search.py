"""Finding the modules that answer a handler's requests, where those found at its start do not."""

from __future__ import annotations

import contextlib
import pkgutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import nn

from servetune.errors import ServeTuneError, Untunable, explained
from servetune.hosting import Host, Loader
from servetune.hosts.inprocess.pickling import Pickled, register_classes, unpickled
from servetune.model.discovery import find_modules, reachable, unwrapped, weights
from servetune.model.watch import HOOKED, TRAINING, makeup_digest
from servetune.policy import Job, back_off
from servetune.serving.faults import log
from servetune.serving.tuner import Tuner

_STEADY = 2  # requests through which a new module must have stayed as it is
_LONG_STEADY = 100  # where the old one has been in use, and may be again
_UNCALLED = 20  # requests with no call of a module, after which its children are tuned
_MOST_CHILDREN = 16
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 3600.0
_PATIENCE = 60.0
_LOAD_EARLY = "Load it in initialize, and leave it as it is."


class ModuleSearch:
    """Replaces a tuner that no request reaches any more. One that gets calls is left alone."""

    def __init__(self, tuner: Tuner, start: Callable[[Tuner], None]) -> None:
        self._first, self._start = tuner.host, start
        self._late = self._first
        """The host with the latest copy of the modules, if the builder needs one."""
        self.requests = 0
        """The host counts those that it has answered."""
        self._changes, self._not_before = 0, 0.0
        self._follow(tuner)

    def _follow(self, tuner: Tuner) -> None:
        self._tuner, self._known = tuner, self._held(tuner)
        self._seen: object = None
        self._calls = 0
        self._looked = self._since = self.requests

    def _held(self, tuner: Tuner) -> set[int]:
        with contextlib.suppress(Exception):  # the tuner has said why there are none
            return set(map(id, find_modules(self._first.roots, tuner.settings.modules).values()))
        return set()

    def look(self) -> None:
        """From the tuner's background loop."""
        tuner, requests = self._tuner, self.requests
        if requests == self._looked or time.monotonic() < self._not_before:
            return
        self._looked, calls = requests, sum(state.calls for state in tuner.states)
        if calls != self._calls:
            self._calls, self._seen = calls, None
            return
        held, watches = self._held(tuner), [i.watch for i in tuner.roots]
        if (seen := (held, [watch.epoch for watch in watches])) != self._seen:
            self._seen, self._since = seen, self.requests
        changed = watches and all(w.check() not in (None, HOOKED, TRAINING) for w in watches)
        if held and (held != self._known or changed):
            if requests >= self._since + (_STEADY if calls < _UNCALLED else _LONG_STEADY):
                self._change(self._with_copies)
        elif requests >= self._since + _UNCALLED and (children := self._uncalled()):
            settings = tuner.settings.model_copy(update={"modules": children})
            self._change(lambda: self._late._replace(settings=lambda: settings))

    def _uncalled(self) -> tuple[str, ...]:
        """The children of modules whose `forward` is never called, as with `get_text_features`."""
        tuner = self._tuner
        named = tuner.settings.modules and tuner.host.settings is self._first.settings
        if named or tuner.heartbeat.calls or tuner.heartbeat.engine:
            return ()
        children = [path for i in tuner.roots for path in _children(i.path, i.module)]
        return tuple(children) if len(children) <= _MOST_CHILDREN else ()

    def _with_copies(self) -> Host:
        """No request is replayed to make the builder's handler load them."""
        if self._tuner.settings.builder:
            what = "The module came after initialize, so a builder on another node cannot have it."
            raise Untunable(what, _LOAD_EARLY)
        modules = dict(reachable(self._first.roots))
        with explained("The module came after initialize, and cannot be copied", _LOAD_EARLY):
            copies, code = Pickled(modules), makeup_digest(modules)
        first = self._first.loader
        loader = first.but(function=f"{__name__}:load", data=first.model_dump())
        self._late = self._first._replace(loader=loader, handover=copies.send, code=code)
        return self._late

    def _change(self, make_host: Callable[[], Host]) -> None:
        """In a thread of its own, since it ends the tuner's."""
        old, self._not_before = self._tuner, float("inf")

        def change() -> None:
            try:
                host = make_host()
                for interceptor in old.roots:
                    interceptor.remove()
                old.stop(_PATIENCE)
                self._follow(new := Tuner(host))
                self._start(new)
                log.info("servetune: %s has other modules, which are tuned now.", host.name)
            except ServeTuneError as error:
                (old.give_up if not old.states else log.warning)(error)
            finally:
                self._changes += 1
                pause = back_off(_FIRST_PAUSE, self._changes, _LONGEST_PAUSE)
                self._not_before = time.monotonic() + pause

        def guarded() -> None:
            with old.board.faults.border("looking for other modules"):
                change()

        threading.Thread(target=guarded, name="servetune-search", daemon=True).start()


def _children(path: str, module: nn.Module) -> Iterator[str]:
    for name, child in unwrapped(module).named_children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from _children(f"{path}.{name}", child)
        elif weights(child):
            yield f"{path}.{name}"


def load(job: Job, folder: Path) -> list[object]:
    """The builder's loader. The host's own comes first, and makes their classes importable."""
    first = Loader.model_validate(job.loader.data)
    pkgutil.resolve_name(first.function)(job.but(loader=first), folder)
    modules = unpickled(_LOAD_EARLY)
    for module in modules.values():
        register_classes(module)
    return [modules]
