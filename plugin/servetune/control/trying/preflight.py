"""What the plain archive makes of the first requests, before any time is spent on tuning."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence

from servetune.control.trying.bench import PLAIN, Bench
from servetune.control.trying.bodies import BYTES, Body
from servetune.control.trying.responses import difference
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.client import Reply

_TRIED = 8
_LOGGING = 0.5  # seconds by which the log may be behind a reply


def accepted(bench: Bench, bodies: Sequence[Body]) -> list[Body]:
    """With the content type that the handler takes.

    TorchServe decodes text and JSON for the handler, and many handlers want to do that themselves.
    """
    spread = slice(None, None, max(1, len(bodies) // _TRIED))
    refusals: dict[str, str] = {}
    as_bytes = [body._replace(kind=BYTES) for body in bodies]
    for form in dict.fromkeys((tuple(bodies), tuple(as_bytes))):
        replies = [(body, bench.ask(PLAIN, body)) for body in form[spread]]
        refused = [(body, reply) for body, reply in replies if reply.status != 200]
        if 2 * len(refused) < len(replies):
            return list(form)
        body, reply = refused[0]
        answer = f"{said(reply)}{_raised(bench) if reply.status >= 500 else ''}"
        refusals.setdefault(answer, f"To {body.source}, sent as {body.kind}, it answered {answer}")
    raise ServeTuneError(
        f"The plain archive refuses {len(refused)} of {len(replies)} requests, so nothing was "
        f"tuned. {' '.join(refusals.values())} Give --requests bodies as its clients send them."
    )


def said(reply: Reply) -> str:
    return f"{reply.status or 'nothing'}: {' '.join(reply.text.split())[:200]}."


def _raised(bench: Bench) -> str:
    """TorchServe tells the client only that the prediction failed."""
    time.sleep(_LOGGING)
    errors = re.findall(r"MODEL_LOG - ([\w.]*(?:Error|Exception)\b.*)", bench.server.log())
    return f" The handler raised {errors[-1][:200].rstrip('.')}." if errors else ""


def unsteadiness(bench: Bench, bodies: Sequence[Body], tolerance: float) -> list[str]:
    """A note, if the plain archive answers one request in two ways."""
    for body in bodies[:3]:
        first, second = (bench.ask(PLAIN, body) for _ in range(2))
        if found := difference(first.body, second.body, tolerance):
            return [
                f"The plain archive's own responses vary{found.place}, from {found.before} to "
                f"{found.after}, so responses will count as changed whatever serves."
            ]
    return []
