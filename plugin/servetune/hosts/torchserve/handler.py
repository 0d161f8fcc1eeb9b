"""The entry point that TorchServe calls: the user's handler, with a tuner behind it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from servetune.hosts.torchserve.client import HEADER, TIMING_HEADER, TIMING_VARIABLE
from servetune.hosts.torchserve.module_search import ModuleSearch
from servetune.hosts.torchserve.reporter import Reporter
from servetune.hosts.torchserve.user_handler import UserHandler, host_of, start_handler
from servetune.serving.tuner import Tuner
from servetune.store.manifests import ORIGINAL
from servetune.store.records import Heartbeat
from servetune.versions import zip_equal


class TunedHandler:
    """Faults of the user's handler reach TorchServe as they always did; faults of tuning never."""

    def __init__(self, context: Any) -> None:
        self._tells_stages = os.environ.get(TIMING_VARIABLE) == "1"
        self._user, tuner = self._load(context)
        self._search = ModuleSearch(tuner, self._start)
        self._start(tuner)

    def _start(self, tuner: Tuner) -> None:
        self.tuner, self._reporter = tuner, (reporter := Reporter(tuner))

        def on_beat(beat: Heartbeat) -> None:
            reporter.report(beat)
            self._search.look()

        tuner.on_beat, tuner.board.stopwatch.times_all = on_beat, self._tells_stages
        tuner.start()

    def _load(self, context: Any) -> tuple[UserHandler, Tuner]:
        section = (context.model_yaml_config or {}).get("servetune")
        name = section.get("handler") if isinstance(section, Mapping) else None
        user = start_handler(name, context)
        return user, Tuner(host_of(context, user.roots))

    def handle(self, data: list[Any], context: Any) -> Any:
        requests = context.request_processor or []
        describing = [r.get_request_property("describe") == "True" for r in requests]
        if any(describing):
            return self._handle_mixed(data, context, describing)
        return self._predict(data, context)

    def _predict(self, data: list[Any], context: Any) -> Any:
        requests = context.request_processor or []

        def announce(engine: str) -> None:
            for request in requests:
                request.add_response_property(HEADER, engine)

        # Set now, not afterwards: a handler that streams sends its headers with the first part.
        announce(ORIGINAL)
        explains = any(r.get_request_property("explain") == "True" for r in requests)
        with self.tuner.board.request(announce, bypass=explains):
            replies = self._user.handle(data, context)
        self._search.requests += not explains
        if self._tells_stages and (stages := self.tuner.board.stopwatch.latest):
            timing = ", ".join(f"{name};dur={1e3 * s:.3f}" for name, s in stages._asdict().items())
            for request in requests:
                request.add_response_property(TIMING_HEADER, timing)
        return replies

    def _handle_mixed(self, data: list[Any], context: Any, describing: list[bool]) -> Any:
        """Any client can send the describe header, in any batch. The others must not notice."""
        replies: dict[int, Any] = {}
        if others := [index for index, asks in enumerate(describing) if not asks]:
            answers = self._part(data, context, others, self._predict)
            if not isinstance(answers, list) or len(answers) != len(others):
                return answers
            replies = dict(zip_equal(others, answers))
        description = self._part(data, context, [describing.index(True)], self._describe)
        return [replies.get(index, description) for index in range(len(data))]

    def _describe(self, data: list[Any], context: Any) -> str:
        status = self._reporter.public_status()
        if self._user.describes_itself:
            board = self.tuner.board
            with board.request(bypass=True), board.faults.border("the handler's own description"):
                own = self._user.handle(data, context)[0]
                own = json.loads(own) if isinstance(own, str) and own.lstrip()[:1] == "{" else own
                fields = own if isinstance(own, dict) else {"description": own}
                return json.dumps(status | fields | {"servetune": status})
        return json.dumps(status)

    @staticmethod
    def _part(data: list[Any], context: Any, indices: list[int], handle: Any) -> Any:
        """Handle some of a batch's requests as if they were the whole batch."""
        requests, ids = context.request_processor, context.request_ids
        context.request_processor = [requests[index] for index in indices]
        context.request_ids = {new: ids[old] for new, old in enumerate(indices)}
        try:
            return handle([data[index] for index in indices], context)
        finally:
            context.request_processor, context.request_ids = requests, ids


def entry_point(kind: type[TunedHandler]) -> Callable[[Any, Any], Any]:
    """TorchServe calls it once with no data to load the model, and then for every batch."""
    handlers: dict[int, tuple[Any, TunedHandler]] = {}

    def handle(data: list[Any] | None, context: Any) -> Any:
        known = handlers.get(id(context))
        if known is None:
            known = handlers[id(context)] = context, kind(context)
        return None if data is None else known[1].handle(data, context)

    return handle


handle = entry_point(TunedHandler)
