"""What a worker tells TorchServe: metrics, and the status for describe calls."""

from __future__ import annotations

import json
import logging
import re
import socket
import time
from typing import Any

from servetune.serving import reporter
from servetune.serving.tuner import Tuner

_PATH = re.compile(r"""(?:\w+://|\barn:)[^\s"',\\]+|(?<![\w.])/[^\s"',:;\\]+/[^\s"',:;\\]*""")
_MAY_HOLD_WORDS = {"call", "profiles", "outputs", "also_labels", "figures", "shadow_figures"}
_SENTENCES = {"why", "reason", "stage", "problem", "what", "where"}
_WITHHELD = "See 'servetune status': this may hold words of requests."

log = logging.getLogger("servetune")


class Reporter(reporter.Reporter):
    """`report` runs in the background. `public_status` only reads what it left."""

    def __init__(self, tuner: Tuner) -> None:
        super().__init__(tuner, _log_metric)

    def public_status(self) -> dict[str, Any]:
        """Inference clients can ask for it too, so it has no path, host or word of a request."""
        text = _PATH.sub("<path>", json.dumps(self.status))
        status: dict[str, Any] = json.loads(text, object_hook=_wordless if self.worded else None)
        status.pop("log")
        for process in (*status["workers"], status["builder"] or {}):
            process.pop("host", None)
        return status


def _log_metric(name: str, value: float, kind: str, labels: dict[str, str]) -> None:
    """TorchServe reads metrics from the worker's log, in this form.

    Its Python objects are not used: they belong to the request thread, and are sent only with a
    request, so an idle worker would never report.
    """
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
