"""A worker's metrics, and the status of its server that they are read from."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable

from servetune.serving.tuner import Tuner
from servetune.store.records import Heartbeat
from servetune.store.status import describe_workers

METRICS = {
    "EngineCalls": "Calls answered by an engine",
    "Fallbacks": "Calls answered by the original",
    "Faults": "Faults of tuning. None of them failed a call",
    "ShadowRows": "Rows replayed on the original",
    "RequestBeforeMs": "A request's median time in the handler, as it would be with the original",
    "RequestAfterMs": "A request's median time in the handler",
    "ModuleShare": "The tuned modules' share of that time",
    "Coverage": "The engine's share of the calls that it was built from",
    "Speedup": "The module call alone: the engine's speed over the original's, in its race",
    "Tuned": "Whether an engine serves",
    "Building": "Whether a builder is at work",
    "SampleRows": "Rows in the store",
}
_EVERY = 5.0

Send = Callable[[str, float, str, dict[str, str]], None]
"""Takes a name, what a COUNTER has gained or a GAUGE shows, which of these it is, and labels."""


class Reporter:
    """`report` is for `Tuner.on_beat`."""

    def __init__(self, tuner: Tuner, send: Send) -> None:
        self._tuner, self._send = tuner, send
        self.status = describe_workers(tuner.host.name, [tuner.heartbeat], None)
        self.worded = False
        """Whether the status may hold words of requests."""
        self._status_of: tuple[object, float] = None, 0.0
        self._sent, self._sent_at = tuner.heartbeat, 0.0

    def report(self, beat: Heartbeat) -> None:
        now = time.monotonic()
        # Numbers in the sentence change with every row.
        gist = beat.engine, beat.purges, beat.problem, beat.baked, re.sub(r"\d+", "", beat.why)
        stale = now - self._status_of[1] >= self._tuner.model.store.pace.status
        try:
            if gist != self._status_of[0] or stale:
                self._status_of = gist, now
                self._refresh(beat)
        finally:
            if now - self._sent_at >= _EVERY or beat.engine != self._sent.engine:
                self._sent_at = now
                self._send_metrics(beat)

    def _refresh(self, beat: Heartbeat) -> None:
        model = self._tuner.model
        try:
            others = [w for w in model.heartbeats(beat.replica) if w.id != beat.id and w.alive()]
            workers = [w for w in others if w.version == beat.version]
            target = model.target(beat.target) if beat.target else None
            status = describe_workers(model.name, [*workers, beat], target)
            worded = bool(target and target.worded())
            self.worded |= worded  # a request may read between these lines
            self.status, self.worded = status, worded
        except Exception:
            self.status = describe_workers(model.name, [beat], None)
            raise

    def _send_metrics(self, beat: Heartbeat) -> None:
        model = {"ModelName": self._tuner.host.name, "ModelVersion": self._tuner.host.version}
        totals = _totals(beat)
        if beat.id == self._sent.id:  # a forked process counts afresh
            totals -= _totals(self._sent)
        for (name, reason), more in (+totals).items():
            self._send(name, more, "COUNTER", model | ({"Reason": reason} if reason else {}))
        self._sent = beat
        engine = self.status["engine"] if beat.engine else None
        gauges = {
            "Speedup": engine["speedup"] if engine else 1.0,
            "Tuned": int(beat.engine is not None),
            "Building": int(self.status["builder"] is not None),
            "SampleRows": beat.rows,
        }
        if request := beat.request:
            times = {"RequestBeforeMs": request.before_ms, "RequestAfterMs": request.after_ms}
            gauges = times | {"ModuleShare": request.module_share} | gauges
        if not engine or engine["coverage"] is not None:
            gauges["Coverage"] = engine["coverage"] if engine else 0.0
        for name, value in gauges.items():
            self._send(name, value, "GAUGE", model)


def _totals(beat: Heartbeat) -> Counter[tuple[str, str]]:
    """By name and reason."""
    totals = Counter({("EngineCalls", ""): beat.engine_calls, ("ShadowRows", ""): beat.shadow_rows})
    totals.update({("Fallbacks", reason): n for reason, n in beat.fallbacks.items()})
    totals.update({("Faults", activity): n for activity, n in beat.faults.items()})
    return totals
