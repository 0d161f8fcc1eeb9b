"""A last candidate: the winner for small calls together with the winner for large ones."""

from __future__ import annotations

import contextlib
import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from servetune.model.route import LoadedRoute
from servetune.store.manifests import Part, Route
from servetune.store.target import describe_artifact
from servetune.traffic.conditions import EXACT
from servetune.tuning.job.journal import Journal
from servetune.tuning.judging.gate import Exam
from servetune.tuning.judging.race import Race
from servetune.tuning.served.publishing import Publishing, load

_LEAST_EXACT_FIRST = "int8", "fp8", "bf16", "fp16", "fp32"


def pair_up(selection: Publishing, journal: Journal, work: Path) -> None:
    """What serves, with one of its `partners`. Both have passed the gate, and so must the pair."""
    samples, store = selection.samples, journal.store
    partners = {route.id: route for route in reversed(selection.partners)}
    for partner in partners.values():
        holder = selection.holder
        if not (holder and selection.may_share(partner, holder.route)):
            continue
        routes = [partner, holder.route]
        selection.stage(f"racing {partner.label} at each size")
        try:
            loaded = load(partner, store.fetch(partner.artifact), samples, journal)
            with contextlib.closing(loaded):
                fits = _memory(loaded) + _memory(holder) <= journal.job.settings.engine_memory
                division = fits and Race(samples, [loaded, holder], journal.job.threads).division()
            if not division:
                continue
            pair = _up_to(routes.pop(division.small), division.size), routes.pop()
            folder = Path(tempfile.mkdtemp(dir=work))
            for number, route in enumerate(pair):
                source = store.fetch(route.artifact)
                for name in route.artifact.files:
                    shutil.copyfile(source / name, folder / f"{number}.{name}")
        except Exception as error:  # noqa: BLE001 - it ends only this candidate
            selection.failed(f"{partner.label}|{holder.route.label}", partner.precision, error)
            continue
        selection.enter(_joined(pair, folder), folder, None, Exam())
        shutil.rmtree(folder)


def _memory(loaded: LoadedRoute) -> int:
    """Its files, and the graphs of its fixed shapes."""
    route, held = loaded.route, loaded.runner.memory_for
    buckets = map(route.padding.layout.shapes, route.padding.buckets) if route.padding else ()
    return route.artifact.size + sum(map(held, buckets))


def _up_to(route: Route, size: int) -> Route:
    """Only for calls whose inputs hold no more values than that."""
    terms = []
    for dims in route.envelope.layout.inputs.values():
        fixed = math.prod(dim for dim in dims if isinstance(dim, int))
        terms.append("*".join([str(fixed), *(EXACT + d for d in dims if isinstance(d, str))]))
    conditions = *route.envelope.conditions, f"{' + '.join(terms)} <= {size}"
    return route.but(envelope=route.envelope.but(conditions=conditions))


def _joined(pair: Sequence[Route], folder: Path) -> Route:
    large = pair[-1]
    return Route(
        signature=large.signature,
        label="|".join(route.label for route in pair),
        backend=large.backend,
        # Both, even if they are one: a release that knows no pairs then takes it for another's.
        release=", ".join(route.release for route in pair),
        precision=min((route.precision for route in pair), key=_LEAST_EXACT_FIRST.index),
        artifact=describe_artifact(folder),
        envelope=large.envelope,
        outputs=large.outputs,
        parts=tuple(Part(path="", route=route, result=None) for route in pair),
    )
