"""The status document: what serves, and why, as read from the store."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from servetune.errors import Damaged, Unfamiliar
from servetune.quantities import rounded
from servetune.store.manifests import Current, Engine, Route
from servetune.store.records import Heartbeat, Lease, Ledger, RequestTimes
from servetune.store.target import TargetStore
from servetune.traffic.drift import CLOSE_CALL


def describe_workers(
    model: str, heartbeats: Sequence[Heartbeat], target: TargetStore | None
) -> dict[str, Any]:
    """The status of one version. The last heartbeat speaks for the others."""
    lead = heartbeats[-1]
    workers = [worker for worker in heartbeats if worker.alive()]
    current, ledger, lease, damage = Current(), Ledger(), None, None
    if target:
        ledger, lease = target.ledger(), target.builder()
        try:
            current = target.current() or current
        except Damaged as error:
            damage = f"{error} Workers keep what they have; 'servetune rebuild' starts afresh."
        except Unfamiliar as error:
            damage = f"{error} Workers keep what they have."
    hardware = [lead, *(worker for worker in workers if worker.engine)][-1].hardware
    seen, ledger = current.seen_by(hardware), ledger.seen_by(hardware, current)
    engine = seen.serving(lead.mode)
    adopted = [worker.engine for worker in workers if worker.engine]
    if workers and (engine is None or engine.id not in adopted):
        engine = seen.engine(adopted[-1]) if adopted else None
    timed = [w for w in workers if w.request and w.engine == (engine and engine.id)]
    request = max(timed, key=lambda worker: worker.calls).request if timed else None
    state, why = _state(workers, engine, seen, ledger, lease, lead.mode)
    if state == "stopped":
        why = " ".join([why, *_last_words(lead, ledger)])
    elif state == "tuned" and request:
        why = f"{_gain(request)} {why}"
    notes = [*_unrunnable(current, workers), *(worker.baked for worker in workers)]
    why = " ".join([why, *_uncovered(engine), *filter(None, dict.fromkeys(notes))])
    calls = sum(worker.calls for worker in workers)
    refusals = [w.refusal for w in workers or [lead]] + [
        a.refusal for a in ledger.attempts.values()
    ]
    log = lead.log if lead.log and (ledger.builds or lease or lead.refusal) else None
    if log and state in ("untuned", "stopped") and not (lead.engine or current.pin):
        why += f" Log: {log}"
    killed = [ledger.running] if ledger.running and lease is None else []
    return {
        "model": model,
        "version": lead.version,
        "state": state,
        "why": damage or why,
        "request": request and request.model_dump(),
        "log": log,
        "refusals": [asdict(refusal) for refusal in dict.fromkeys(refusals) if refusal],
        "engine": engine and _engine(engine, current),
        "builder": lease and _builder(lease, ledger),
        "workers": [_worker(worker) for worker in workers],
        "builds": [build.model_dump(mode="json") for build in (*ledger.builds, *killed)],
        "hardware": lead.hardware,
        "mode": lead.mode,
        "pin": current.pin,
        "rows": max((worker.rows for worker in workers), default=lead.rows),
        "calls": calls,
        "engine_share": round(sum(w.engine_calls for w in workers) / calls, 4) if calls else 0.0,
        "fallbacks": dict(sum((Counter(worker.fallbacks) for worker in workers), Counter())),
        "close_calls": sum(worker.fallbacks.get(CLOSE_CALL, 0) for worker in workers),
        "engines": [
            _engine(e, current)
            | {"banned": current.banned(e.id), "published": e.id == current.published}
            for e in current.engines
        ],
        "events": [event.model_dump(mode="json") for event in ledger.events],
    }


def _gain(request: RequestTimes) -> str:
    times = request.before_ms / max(request.after_ms, 1e-9)
    said = (
        f"A request takes {rounded(request.after_ms)} ms in the handler, from about "
        f"{rounded(request.before_ms)}: {times:.2f} times as fast. "
        f"The model is {request.module_share:.0%} of that."
    )
    share, stage = max(
        (request.preprocessing_share, "preprocessing, before the first tuned call"),
        (request.postprocessing_share, "postprocessing, with any untuned module that it runs"),
    )
    if share > request.module_share:
        return f"{said} The bottleneck, at {share:.0%}, is now {stage}."
    return said


def _last_words(lead: Heartbeat, ledger: Ledger) -> Iterator[str]:
    """Why a model that has stopped was not tuned."""
    reasons = [attempt.reason for attempt in ledger.attempts.values()]
    if not lead.engine and (reason := lead.problem or lead.baked or next(iter(reasons), lead.why)):
        yield f"The last one served the original. {reason}"


def _narrowest(route: Route) -> Route:
    """Itself, or that of its parts' routes which takes the least share of its calls."""
    return min((part.route for part in route.parts), key=lambda r: r.coverage or 0, default=route)


def _uncovered(engine: Engine | None) -> Iterator[str]:
    for route in map(_narrowest, engine.routes if engine else ()):
        if route.uncovered:
            share = f"{math.floor(100 * (route.coverage or 0))}% of the calls of {route.signature}"
            yield f"It takes {share} that it was built from. {route.uncovered}"


def _unrunnable(current: Current, workers: Sequence[Heartbeat]) -> Iterator[str]:
    for worker in workers:
        engine, hardware = current.serving(worker.mode), worker.hardware
        routes = engine.routes if engine and hardware and not worker.baked else ()
        served = {route.signature.id for route in routes if current.can_run(route, hardware)}
        for route in routes:
            if route.signature.id not in served:
                built = f"was built with {route.release or current.release}"
                yield f"The route for {route.signature} {built}, but a worker has {hardware}."


def _state(
    workers: Sequence[Heartbeat],
    engine: Engine | None,
    current: Current,
    ledger: Ledger,
    lease: Lease | None,
    mode: str,
) -> tuple[str, str]:
    if not workers:
        return "stopped", "No worker is running."
    busiest = max(workers, key=lambda worker: worker.calls)
    problem = next((worker.problem for worker in workers if worker.problem), None)
    building = lease and f"Building ({lease.trigger}): {lease.stage}."
    wanted = current.serving(mode)
    if engine and not (problem or "").startswith("Not tuned"):
        route = engine.routes[0]
        coverage = _narrowest(route).coverage
        covers = (
            "" if coverage is None else f", and covers {math.floor(100 * coverage)}% of the calls"
        )
        alone = f"The module call alone is {route.speedup:.1f} times as fast as the original's."
        serves = f"Engine {engine.id} ({route.label}) serves{covers}. {alone}"
        return "tuned", f"{serves} {problem or building or busiest.why}".strip()
    if problem:
        return "untuned", problem
    if building:
        return "building", building
    if wanted:
        return "building", f"Engine {wanted.id} is being loaded and checked."
    if any(worker.on_probation for worker in workers):
        return "building", "The original serves for now."
    if mode == "observe" and current.engine(current.published) and not current.pin:
        return "untuned", f"Observing: engine {current.published} serves once you pin it."
    if ledger.running:
        return "building", f"The last builder was killed. {busiest.why}"
    tried = [attempt for attempt in ledger.attempts.values() if not attempt.pending]
    return "untuned" if tried or current.pin or mode == "frozen" else "recording", busiest.why


def _engine(engine: Engine, current: Current) -> dict[str, Any]:
    routes = [
        {
            "signature": route.signature.id,
            "call": str(route.signature),
            **route.model_dump(include={"label", "backend", "precision", "rows", "figures"}),
            "release": route.release or current.release,
            "speedup": round(route.speedup, 2),
            "original_ms": round(route.original_ms, 3),
            "engine_ms": round(route.engine_ms, 3),
            "coverage": _narrowest(route).coverage,
            "outputs": {rule.name: rule.kind for rule in route.outputs.rules},
            "also_labels": [rule.name for rule in route.outputs.rules if rule.also_labels],
            "parts": list(dict.fromkeys(p.route.signature.module for p in route.parts if p.path)),
            "fixed_shapes": sum(len(each.padding.buckets) for each in route.whole if each.padding),
            "profiles": [profile.to_dict() for profile in route.envelope.profiles],
        }
        for route in engine.routes
    ]
    shared = ("label", "backend", "precision", "speedup", "original_ms", "engine_ms", "figures")
    summary = {key: routes[0][key] for key in (*shared, "coverage")}
    return {"id": engine.id, **summary, "time": engine.published, "routes": routes}


def _builder(lease: Lease, ledger: Ledger) -> dict[str, Any]:
    candidates = ledger.running.candidates if ledger.running else ()
    return {
        "pid": lease.process.pid,
        "host": lease.process.host,
        "trigger": lease.trigger,
        "stage": lease.stage,
        "candidates": [candidate.model_dump(mode="json") for candidate in candidates],
    }


def _worker(worker: Heartbeat) -> dict[str, Any]:
    shown = {"id", "replica", "hardware", "problem", "calls", "engine_calls", "fallbacks", "faults"}
    return {
        "pid": worker.process.pid,
        "host": worker.process.host,
        "engine": worker.engine or "original",
        **worker.model_dump(include=shown | {"shadow_rows", "shadow_figures"}),
    }
