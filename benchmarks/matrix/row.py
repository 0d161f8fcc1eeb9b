"""One row of the matrix, and how it is run."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.matrix.material import Material
from benchmarks.matrix.transports import Transport, rest
from servetune.control.status import model_status
from servetune.hosts.torchserve.archives import wrap_archive
from servetune.hosts.torchserve.server import Reply, TorchServe
from servetune.versions import zip_equal

_COMPARED = 80
_BLOCK = 8
_PASSES = 3
_NUMBER = re.compile(r"-?\d+\.?\d*(?:e-?\d+)?")
_ROUNDING = 1e-3
_QUANTIZING = 0.2  # a cosine of 0.99 is a difference of 0.14
_PATIENCE = 5.0  # seconds with no builder, after which none is coming


@dataclass(frozen=True)
class Row:
    name: str
    archive: Callable[[Path, Material], Path]
    """Makes the user's archive in a folder."""
    traffic: Callable[[Material], Sequence[Any]]
    tuned: int = 1
    """The routes that must serve in the end. With 0, being unharmed is enough."""
    settings: dict[str, Any] = field(default_factory=dict)
    properties: dict[str, str] = field(default_factory=dict)
    transport: Transport = rest
    clients: int = 1
    rejected: Sequence[Any] = ()
    """Requests on which the original raises."""
    ordered: bool = True
    """False where rounding may reorder a reply, as with detections of one score."""
    lacks: Callable[[Material], str | None] = lambda material: None
    """What the row needs and does not have here."""


def difference(expected: Reply, found: Reply, ordered: bool = True) -> float:
    """Between the numbers in two replies, relative to their size."""
    a, b = (np.array(_NUMBER.findall(reply.text), float) for reply in (expected, found))
    if len(a) != len(b) or not a.any():
        return float(expected.body != found.body)
    a, b = (a, b) if ordered else (np.sort(a), np.sort(b))
    return float(np.linalg.norm(a - b) / np.linalg.norm(a))


def _settled(home: Path, timeout: float) -> dict[str, Any]:
    started = busy = time.monotonic()
    while True:
        status, now = model_status("tuned", home), time.monotonic()
        if (
            status["builder"]
            or status["state"] == "building"
            or "A builder is at work" in status["why"]
        ):
            busy = now
        if now - busy > _PATIENCE or now - started > timeout:
            return status
        time.sleep(0.5)


def run(
    row: Row,
    material: Material,
    folder: Path,
    timeout: float,
    when_ready: Callable[[], Any] = nullcontext,
) -> dict[str, Any]:
    """Send the traffic, wait for the builder, then compare with the unwrapped archive on more."""
    store, home = folder / "store", folder / "home"
    store.mkdir()
    plain = row.archive(folder, material)
    plain = plain.rename(store / plain.name)
    tuned = store / plain.name.replace("plain", "tuned")
    traffic = row.traffic(material)
    unseen = min(_COMPARED, len(traffic) // 5)
    compared, bodies = traffic[:unseen], traffic[unseen:]
    brief = {"min_samples": len(bodies) * 3 // 4, "search_time": 0}
    wrap_archive(plain, tuned, brief | row.settings)

    env = {"SERVETUNE_HOME": str(home), "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    models = {"plain": plain.name, "tuned": tuned.name}
    server = TorchServe(
        store, models, workdir=folder / "server", env=env, properties=row.properties
    )
    with server, ThreadPoolExecutor(row.clients) as pool:

        def send(model: str, bodies: Sequence[Any]) -> list[Reply]:
            return list(pool.map(lambda body: row.transport(server, model, body), bodies))

        replies: list[Reply] = []
        for _ in range(_PASSES):  # a worker that is still starting records only a part
            replies += send("tuned", bodies)
            if not row.tuned:  # a module with state must see the same calls in both
                send("plain", bodies)
            status = _settled(home, timeout)
            if len((status["engine"] or {}).get("routes", ())) >= row.tuned:
                break
        builds = len(status["builds"])
        expected, found = [], []
        with when_ready():
            for start in range(0, len(compared), _BLOCK):  # in turns, since they are timed too
                expected += send("plain", compared[start : start + _BLOCK])
                found += send("tuned", compared[start : start + _BLOCK])
        errors = [[(r.status, r.body) for r in send(model, row.rejected)] for model in models]
        time.sleep(1 if row.tuned else _PATIENCE + 1)
        status = model_status("tuned", home)

    differences = [difference(a, b, row.ordered) for a, b in zip_equal(expected, found)]
    engine = status["engine"] if status["state"] == "tuned" else None
    quantized = status["engine"] and any(
        r["precision"] != "fp32" for r in status["engine"]["routes"]
    )
    before, after = (np.median([reply.seconds for reply in side]) for side in (expected, found))
    failed = sum(reply.status != 200 for reply in (*replies, *found))
    faults = {
        "requests failed": failed,
        "answers differ": np.median(differences) > _QUANTIZING
        if quantized
        else max(differences) > (_ROUNDING if not status["engine"] else 50 * _ROUNDING),
        "errors differ": errors[0] != errors[1] or any(code == 200 for code, _ in errors[0]),
        "not tuned": row.tuned and not (engine and len(engine["routes"]) >= row.tuned),
        "the engine is idle": row.tuned and not status["engine_share"],
        "it keeps building": status["builder"] or len(status["builds"]) > builds,
    }
    return {
        "row": row.name,
        "faults": [fault for fault, happened in faults.items() if happened],
        "engine": engine and {key: engine[key] for key in ("label", "speedup", "figures")},
        "rows": engine and engine["routes"][0]["rows"],
        "request_speedup": float(before / after),
        "request_ms": [1e3 * float(before), 1e3 * float(after)],
        "why": status["why"],
        "difference": float(np.median(differences)),
        "same": sum(a.body == b.body for a, b in zip_equal(expected, found)),
        "compared": len(compared),
        "sent": len(replies) + len(found),
        "failed": failed,
        "candidates": [c for build in status["builds"] for c in build["candidates"]],
    }
