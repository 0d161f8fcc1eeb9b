"""Gathering a model's status and traffic into the report."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from servetune.control.candidates import shown
from servetune.control.report import charts
from servetune.control.status import model_status, versions_of
from servetune.errors import ServeTuneError
from servetune.store.store import Home, ModelStore
from servetune.traffic.counts import merge
from servetune.traffic.layout import Shapes
from servetune.traffic.signature import Signature


class Calls(NamedTuple):
    """How often one signature was called with each shape."""

    signature: Signature
    counts: Mapping[Shapes, int]


def write_report(model: str, output: Path, home: Home | None = None) -> Path:
    status = model_status(model, home)
    page = render(status, _recorded_calls(versions_of(model, home)[-1].model))
    try:
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ServeTuneError(
            f"{output} could not be written: {error.strerror}. Give -o another file name."
        ) from None
    return output


def render(status: Mapping[str, Any], traffic: Sequence[Calls]) -> str:
    """The page. It has no script, loads nothing, and holds shapes but no recorded values."""
    routes = {route["signature"]: route for route in (status["engine"] or {}).get("routes", ())}
    shapes = []
    for signature, counts in sorted(traffic, key=lambda calls: -sum(calls.counts.values())):
        route = routes.get(signature.id, {})
        profiles = route.get("profiles", ())[: route.get("fixed_shapes") or None]
        axes = charts.find_axes(signature.names, counts, profiles)
        shapes.append((str(signature), sum(counts.values()), list(map(charts.histogram, axes))))

    # Each candidate's latest verdict, by signature.
    latest: dict[str, dict[str, Mapping[str, Any]]] = {}
    for build in (*status["builds"], status["builder"] or {}):
        for candidate in build.get("candidates", ()):
            latest.setdefault(candidate["signature"], {})[candidate["label"]] = candidate
    calls = {each.signature.id: str(each.signature) for each in traffic}
    contests = []
    for signature_id, by_label in latest.items():
        candidates = list(by_label.values())
        title = calls.get(signature_id, candidates[0]["module"])
        contests.append((title, candidates, charts.scatter(candidates)))

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"moment": _moment, "number": _number, "shown": shown}
    environment.globals |= {"WIDTH": charts.WIDTH, "LEFT": charts.LEFT, "RIGHT": charts.RIGHT}
    environment.globals["PROFILE_ROW"] = charts.PROFILE_ROW
    return environment.get_template("page.html").render(
        status=status,
        routes=list(routes.values()),
        shapes=shapes,
        contests=contests,
        timeline=_timeline(status),
        now=time.time(),
    )


def _recorded_calls(model: ModelStore) -> list[Calls]:
    found = []
    for traffic in map(model.traffic, model.signatures()):
        counts = merge(worker.total for worker in traffic.counts().values())
        if counts and (signature := traffic.signature()):
            found.append(Calls(signature, counts))
    return found


def _timeline(status: Mapping[str, Any]) -> list[tuple[float, str, str]]:
    """Time, kind and text, the newest first. The event that ends a build has its outcome."""
    events = sorted(status["events"], key=lambda event: event["time"])
    entries = [(event["time"], "event", event["what"]) for event in events]
    for build in status["builds"]:
        for at, (moment, _, text) in enumerate(entries):
            if 0 <= moment - build["finished"] < 5 and text.endswith(build["reason"]):
                took = f"{build['outcome']}, after {build['finished'] - build['started']:.0f} s"
                entries[at] = moment, build["outcome"], f"{text} ({took})"
                break
    return entries[::-1]


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%d %H:%M:%S")


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
