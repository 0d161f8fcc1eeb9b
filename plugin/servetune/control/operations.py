"""What an operator can order. Each changes `current`, and waits for the workers to follow.

Each returns one sentence. They raise UnknownModel, Conflict for what cannot be done now, and
NotFollowed if the order stands but a worker has not obeyed it in time.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial

from servetune.control.status import Served, one_version, versions_of
from servetune.errors import Conflict, NotFollowed
from servetune.store.manifests import ORIGINAL, Ban, Current, Engine, Route
from servetune.store.purge import Purge
from servetune.store.records import Heartbeat
from servetune.store.store import Home, ModelStore, Store
from servetune.store.target import TargetStore

TIMEOUT = 120.0

_POLL = 0.05

_Serving = dict[str, Engine]
"""By the hardware of a target's workers. Empty if the original serves."""


def rebuild(
    model: str, home: Home | None = None, *, wait: bool = False, timeout: float = 3600
) -> str:
    """Build from the samples there are, whatever the cool-down and earlier refusals say."""
    served = one_version(model, home)
    targets = _targets(served)
    if not any(worker.alive() for worker in served.heartbeats):
        raise Conflict(f"No worker of {model} is running, and workers start the builder. Serve it.")
    if all(worker.mode == "frozen" for worker in served.heartbeats):
        raise Conflict(f"{model} is frozen, so nothing is built. Serve it with mode: auto.")
    if not any(served.model.traffic(key).entries() for key in served.model.signatures()):
        raise Conflict(f"{model} has no recorded samples to build from. Send it some traffic.")
    asked = {}
    for name, target in targets.items():
        target.check()
        ask = partial(_asking, target.ledger().rebuilds)
        asked[name] = target.change(ask, repair=True).rebuilds
    if not wait:
        return "A rebuild is ordered."

    deadline = time.monotonic() + timeout
    for name, target in targets.items():
        while target.ledger().rebuilds < asked[name] or target.builder():
            if time.monotonic() > deadline or not _workers(served):
                raise NotFollowed(f"The rebuild has not ended. See 'servetune status {model}'.")
            time.sleep(4 * _POLL)
        ledger = target.ledger()
        build = ledger.running or ledger.builds[-1]
        if build.outcome in ("failed", "skipped", "refused"):
            log = served.model.log_path(name)
            raise NotFollowed(f"The rebuild has ended ({build.outcome}): {build.reason} Log: {log}")
    _follow(served, TIMEOUT)
    return f"The rebuild has ended ({build.outcome}): {build.reason}"


def _asking(done: int, current: Current) -> Current:
    lifted = tuple(ban.but(artifacts=(), recipes=()) for ban in current.bans)
    return current.but(rebuilds=max(current.rebuilds, done) + 1, bans=lifted)


def reload(model: str, home: Home | None = None, *, timeout: float = TIMEOUT) -> str:
    """Have every worker load its engine afresh."""

    def change(current: Current, serving: _Serving) -> Current:
        if not serving:
            raise Conflict(f"No engine serves {model}, so there is none to reload.")
        return current.but(reloads=current.reloads + 1)

    return _order(one_version(model, home), change, "Reloaded", timeout)


def rollback(
    model: str, home: Home | None = None, *, timeout: float = TIMEOUT, signature: str | None = None
) -> str:
    """Go back to the engine before, or to the original, and ban the one that serves.

    With the id of a `signature`, only its route goes back, and the others serve on.
    """
    served = one_version(model, home)
    mode = served.heartbeats[-1].mode

    def change(current: Current, serving: _Serving) -> Current:
        engine = current.serving(mode)
        if engine is None or not serving:
            raise Conflict(f"The original serves {model}, so there is nothing to roll back.")
        if signature is None:
            after = current.banning(_rolled_back(engine, ())).serving(mode)
            gone = [route for route in engine.routes if not (after and route in after.routes)]
            return current.banning(_rolled_back(engine, gone))
        steps = {
            route.id: (route, current.seen_by(hardware).route_before(engine.id, route))
            for hardware, seen in serving.items()
            if (route := seen.route(signature))
        }
        if not steps:
            known = ", ".join({r.signature.id: r for e in serving.values() for r in e.routes})
            raise Conflict(f"No route of {model} serves {signature!r}. Name one of: {known}.")
        for route, before in steps.values():
            ban = _rolled_back(current.serving(mode) or engine, [route])
            current = current.banning(ban.but(faulty={signature: route.id}), before)
        return current

    return _order(served, change, "Rolled back", timeout)


def _rolled_back(engine: Engine, routes: Sequence[Route]) -> Ban:
    return Ban(
        engine=engine.id,
        kind="rollback",
        reason="it was rolled back.",
        time=time.time(),
        artifacts=tuple(route.artifact.id for route in routes),
        recipes=tuple((route.signature.id, route.label) for route in routes),
    )


def pin(
    model: str, engine: str | None = None, home: Home | None = None, *, timeout: float = TIMEOUT
) -> str:
    """Serve this engine, or the original, until `unpin`. By default, the published engine."""
    served = one_version(model, home)
    stored = [e.id for t in _targets(served).values() for e in (t.current() or Current()).engines]
    if engine not in (None, ORIGINAL, *stored):
        choices = ", ".join([*stored, ORIGINAL])
        raise Conflict(f"{model} has no engine {engine!r}. Pin one of: {choices}.")

    def change(current: Current, _: _Serving) -> Current:
        if engine not in (None, ORIGINAL) and current.engine(engine) is None:
            return current  # it is another kind of hardware's
        serving = current.serving(served.heartbeats[-1].mode)
        chosen = engine or (serving.id if serving else current.published)
        if chosen is None:
            raise Conflict(f"{model} has no engine to pin. To keep it so, pin {ORIGINAL}.")
        return current.but(pin=chosen, bans=tuple(b for b in current.bans if b.engine != chosen))

    return _order(served, change, "Pinned", timeout)


def unpin(model: str, home: Home | None = None, *, timeout: float = TIMEOUT) -> str:
    """Go back to serving whatever the builder publishes."""
    return _order(one_version(model, home), lambda now, _: now.but(pin=None), "Unpinned", timeout)


def purge(
    model: str, home: Home | None = None, *, timeout: float = TIMEOUT, engines: bool = False
) -> str:
    """Delete what requests have left, for all versions: in the store, in workers and builders.

    With `engines`, also those that hold no more than statistics of the requests.
    """
    keeper = versions_of(model, home)[-1].model
    done = [_purge(keeper, timeout, engines)]
    if (default := Store(home)).home != keeper.store.home:  # from before the `store` setting
        done.append(_purge(default.model(keeper.name), timeout, engines))
    said = f"Deleted {sum(each.samples for each in done)} samples."
    dropped = ", ".join(sorted(engine for each in done for engine in each.engines))
    return f"{said} Engines deleted: {dropped}." if dropped else said


def _purge(store: ModelStore, timeout: float, engines: bool) -> Purge:
    purging = Purge(store, engines)
    try:
        purging.begin()
        for served in {w.version: Served(store, [w]) for w in store.heartbeats()}.values():
            _follow(served, timeout, lambda worker, current: worker.purges >= current.purges)
        purging.dismiss_builders()  # a worker may have started one before it followed
        deadline = time.monotonic() + timeout
        while builder := purging.builder():
            if time.monotonic() > deadline:
                raise NotFollowed(
                    f"Builder {builder.pid} on {builder.host} holds samples, and has not ended in "
                    f"{timeout:g} seconds. End it, and purge again."
                )
            time.sleep(_POLL)
    finally:
        purging.finish()
    return purging


def _targets(served: Served) -> dict[str, TargetStore]:
    if not served.targets:
        why = served.heartbeats[-1].problem or "Its workers are still starting; try again."
        raise Conflict(f"{served.model.name} is not being tuned. {why}")
    return served.targets


def _order(
    served: Served, change: Callable[[Current, _Serving], Current], verb: str, timeout: float
) -> str:
    def changed(name: str, current: Current) -> Current:
        return change(current, served.serving(name, current))

    results, refusal = [], None
    for name, target in _targets(served).items():
        try:
            serving = served.serving(name, target.change(partial(changed, name)))
        except Conflict as conflict:
            refusal = conflict
            continue
        who = next((f"engine {engine.id}" for engine in serving.values()), "the original")
        results.append(f"{verb}: {who} serves.")
        target.note(results[-1])
    if refusal and not results:
        raise refusal
    _follow(served, timeout)
    return " ".join(results)


def _workers(served: Served) -> list[Heartbeat]:
    heartbeats = served.model.heartbeats()
    return [w for w in heartbeats if w.version == served.version and w.target and w.alive()]


def _serves(worker: Heartbeat, current: Current) -> bool:
    engine = current.seen_by(worker.hardware).serving(worker.mode)
    # A heartbeat from before an engine was adopted would look like one from after its rollback.
    recent = engine is not None or worker.followed is None or worker.followed >= current.number
    return recent and worker.engine == (engine and engine.id) and worker.reloads == current.reloads


def _follow(
    served: Served, timeout: float, done: Callable[[Heartbeat, Current], bool] = _serves
) -> None:
    def is_behind(worker: Heartbeat) -> bool:
        return not done(worker, served.model.target(worker.target or "").current() or Current())

    deadline = time.monotonic() + timeout
    while behind := list(filter(is_behind, _workers(served))):
        if time.monotonic() > deadline:
            pids = ", ".join(str(worker.process.pid) for worker in behind)
            raise NotFollowed(
                f"The order stands, but worker {pids} has not followed it in {timeout:g} seconds. "
                f"{behind[0].problem or 'See its log.'}"
            )
        time.sleep(_POLL)
