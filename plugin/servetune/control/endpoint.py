"""The routes under /servetune on TorchServe's management port.

ServeTuneEndpoint.java runs `python -m servetune.control.endpoint METHOD URI` for each request.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, unquote

from servetune.control import operations
from servetune.control.status import all_statuses, model_status
from servetune.errors import Conflict, NotFollowed, ServeTuneError, UnknownModel, one_line
from servetune.store.store import Home

_ACTIONS: dict[str, Callable[..., str]] = {
    "rebuild": operations.rebuild,
    "reload": operations.reload,
    "rollback": operations.rollback,
    "pin": operations.pin,
    "unpin": operations.unpin,
}
_QUERIES = {"pin": "engine", "rollback": "signature"}
_CODES = {UnknownModel: 404, Conflict: 409, NotFollowed: 504}
# The Java side ends this process after 120 seconds.
_TIMEOUT = 100
_USAGE = (
    "Use GET /servetune/MODEL or POST /servetune/MODEL/ACTION, where MODEL is NAME or "
    f"NAME/VERSION and ACTION is one of {', '.join(_ACTIONS)}."
)

Answer = tuple[int, dict[str, Any]]


def answer(method: str, uri: str, home: Home | None = None) -> Answer:
    path, _, query = uri.partition("?")
    parts = [unquote(part) for part in path.rstrip("/").split("/")[2:]]
    action = parts.pop() if len(parts) > 1 and parts[-1] in _ACTIONS else None
    if len(parts) > 2 or (method == "POST" and not action):
        return _message(404, f"There is no such route. {_USAGE}")
    if method != ("POST" if action else "GET"):
        return _message(405, f"{method} is not allowed here. {_USAGE}")

    # A misspelt or empty parameter must not pin or roll back anything but what was meant.
    given = parse_qsl(query, keep_blank_values=True)
    if len(given) > 1 or any(
        key != _QUERIES.get(action or "") or not value for key, value in given
    ):
        takes = "Only pin takes ?engine=ID, and only rollback ?signature=ID."
        return _message(400, f"{query!r} is not understood. {takes}")

    model = "/".join(parts)
    try:
        if action:
            said = _ACTIONS[action](model, home=home, timeout=_TIMEOUT, **dict(given))
            return _message(200, said)
        return 200, model_status(model, home) if parts else {"models": all_statuses(home)}
    except (ServeTuneError, OSError) as error:
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), 500)
        return _message(code, one_line(error))


def _message(code: int, message: str) -> Answer:
    return code, {"code": code, "message": message}


if __name__ == "__main__":
    code, document = answer(sys.argv[1], sys.argv[2])
    print(code, json.dumps(document, indent=2), sep="\n")
