"""What a worker tells TorchServe: metrics, and the status for describe calls."""

from __future__ import annotations

import json
import logging
import re
import socket
import time
from collections import Counter
from typing import Any

from servetune.serving.tuner import Tuner
from servetune.store.records import Heartbeat
from servetune.store.status import describe_workers

_METRICS_EVERY = 5.0
_PATH = re.compile(r"""(?:\w+://|\barn:)[^\s"',\\]+|(?<![\w.])/[^\s"',:;\\]+/[^\s"',:;\\]*""")
_MAY_HOLD_WORDS = {"call", "profiles", "outputs", "also_labels", "figures", "shadow_figures"}
_SENTENCES = {"why", "reason", "stage", "problem", "what", "where"}
_WITHHELD = "See 'servetune status': this may hold words of requests."

log = logging.getLogger("servetune")


class Reporter:
    """`report` runs in the background. `public_status` only reads what it left."""

    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner
        self._status = describe_workers(tuner.host.name, [tuner.heartbeat], None)
        self._status_of: tuple[object, float] = None, 0.0
        self._sent: Counter[tuple[str, str]] = Counter()
        self._sent_at = 0.0
        self._worded = False

    def public_status(self) -> dict[str, Any]:
        """Inference clients can ask for it too, so it has no path, host or word of a request."""
        text = _PATH.sub("<path>", json.dumps(self._status))
        status: dict[str, Any] = json.loads(text, object_hook=_wordless if self._worded else None)
        for process in (*status["workers"], status["builder"] or {}):
            process.pop("host", None)
        return status

    def report(self, beat: Heartbeat) -> None:
        now = time.monotonic()
        if now - self._sent_at >= _METRICS_EVERY:
            self._sent_at = now
            self._send_metrics(beat)
        # Numbers in the sentence change with every row.
        gist = beat.engine, beat.purges, beat.problem, re.sub(r"\d+", "", beat.why)
        if (
            gist != self._status_of[0]
            or now - self._status_of[1] >= self._tuner.model.store.pace.status
        ):
            self._status_of = gist, now
            self._refresh(beat)

    def _refresh(self, beat: Heartbeat) -> None:
        model = self._tuner.model
        try:
            others = [w for w in model.heartbeats(beat.replica) if w.id != beat.id and w.alive()]
            workers = [w for w in others if w.version == beat.version]
            target = model.target(beat.target) if beat.target else None
            status = describe_workers(model.name, [*workers, beat], target)
            worded = bool(target and target.worded())
            self._worded |= worded  # a request may read between these lines
            self._status, self._worded = status, worded
        except Exception:
            self._status = describe_workers(model.name, [beat], None)
            raise

    def _send_metrics(self, beat: Heartbeat) -> None:
        totals = Counter(
            {("EngineCalls", ""): beat.engine_calls, ("ShadowRows", ""): beat.shadow_rows}
        )
        totals.update({("Fallbacks", reason): n for reason, n in beat.fallbacks.items()})
        totals.update({("Faults", activity): n for activity, n in beat.faults.items()})
        for (name, reason), more in (totals - self._sent).items():
            self._send(name, more, "COUNTER", {"Reason": reason} if reason else {})
        self._sent = totals
        engine = self._status["engine"] if beat.engine else None
        self._send("Speedup", engine["speedup"] if engine else 1.0, "GAUGE", {})
        self._send("Tuned", int(beat.engine is not None), "GAUGE", {})
        self._send("Building", int(self._status["builder"] is not None), "GAUGE", {})
        self._send("SampleRows", beat.rows, "GAUGE", {})

    def _send(self, name: str, value: float, kind: str, labels: dict[str, str]) -> None:
        """TorchServe reads metrics from the worker's log, in this form.

        Its Python objects are not used: they belong to the request thread, and are sent only
        with a request, so an idle worker would never report.
        """
        host = self._tuner.host
        labels = {"ModelName": host.name, "ModelVersion": host.version, **labels}
        text = ",".join(f"{key}:{_label(label)}" for key, label in labels.items())
        log.info(
            "[METRICS]ServeTune%s.Count:%s|#%s|#type:%s|#hostname:%s,%d",
            *(name, value, text, kind, socket.gethostname(), time.time()),
        )


def _wordless(part: dict[str, Any]) -> dict[str, Any]:
    """A part of the status, without the names of inputs and outputs or a sentence that has some."""
    emptied = {key: type(part[key])() for key in _MAY_HOLD_WORDS & part.keys()}
    return part | emptied | {key: part[key] and _WITHHELD for key in _SENTENCES & part.keys()}


def _label(text: str) -> str:
    """`,`, `:` and `|` would corrupt the line."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_")[:80]
