"""One signature's part of a build, from its recording to what the ledger says of it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from servetune import backends
from servetune.backends.interface import Backend
from servetune.errors import Damaged, Untunable
from servetune.model.memory import is_out_of_memory, names_lack_of_memory
from servetune.policy import MOST_FAILURES, NEW_RULES
from servetune.settings import Settings
from servetune.store.manifests import Route
from servetune.store.records import Attempt
from servetune.traffic.counts import class_shares
from servetune.traffic.drift import OUTSIDE_PROFILES, OUTSIDE_RANGE, Window
from servetune.tuning.job.journal import Journal
from servetune.tuning.judging.gate import Exam
from servetune.tuning.judging.sequences import why_unjudged
from servetune.tuning.original.recording import Recording
from servetune.tuning.pipeline import Maker, Pipeline
from servetune.tuning.served.by_size import pair_up
from servetune.tuning.served.maker import ServedMaker
from servetune.tuning.served.parts import PartsMaker, find_parts
from servetune.tuning.served.publishing import Publishing
from servetune.tuning.served.source import ModuleSource


def tune(samples: Recording, journal: Journal, work: Path) -> Attempt:
    job, settings = journal.job, journal.job.settings
    earlier = journal.earlier[samples.signature.id]
    selection = Publishing(samples, journal)

    def scarce() -> int | None:
        rows = samples.recorded_rows
        return rows if rows < settings.min_samples or selection.is_outdated else None

    if job.order.trigger == NEW_RULES and selection.holder and not earlier.pending:
        selection.close()  # What serves has not failed the new rules, so there is nothing to build.
        if selection.is_outdated:
            reason = "It will be gated again when there are twice as many rows."
            return earlier.but(outcome="kept", reason=reason, scarce=scarce())
        return earlier.but(outcome="kept", reason="It has passed this release's gate.", scarce=None)

    source = ModuleSource(samples, journal, work)
    if not selection.too_small():
        _search(source, samples, journal, selection)
    pair_up(selection, journal, work)
    selection.dismiss_incumbent()
    outcome, reason = selection.result()
    lasting = outcome == "published" and job.order.trigger != "engine withdrawn"
    setbacks = 0 if lasting else earlier.setbacks + 1
    passing = any(names_lack_of_memory(report.reason) for report in selection.reports)
    pending = selection.still_pending()
    # An undecided candidate counts like what serves now: it may do so with no other build.
    routes = [each.route.whole[-1] for each in (*pending, selection.holder) if each]
    selection.close()
    return Attempt(
        time=time.time(),
        outcome=outcome,
        reason=reason,
        final=outcome == "failed" and setbacks >= MOST_FAILURES and not passing,
        setbacks=setbacks,
        traffic=_traffic(samples, routes),
        export=source.export,
        pending=pending,
        judged=selection.first_pending,
        scarce=scarce(),
    )


def _search(
    source: ModuleSource, samples: Recording, journal: Journal, selection: Publishing
) -> None:
    """Candidates for the whole root; and for its parts, if it has no export or a slower one."""
    settings, usable = journal.job.settings, journal.job.shared_backends()
    default = backends.get(backends.named(source.device.type, settings.backends)[0])
    if lack := default.unavailable():
        journal.store.note(f"This build goes without {default.name}. {lack.what} {lack.remedy}")
    make = partial(ServedMaker, source=source, samples=samples, journal=journal)
    if samples.decoder and (why := why_unjudged(samples, samples.decoder)):
        selection.report("all but fp32", "", "skipped", why)
        usable = [backend for backend in usable if "fp32" in backend.precisions]
        if "fp32" in (settings.precisions or ["fp32"]):
            exact = settings.model_copy(update={"precisions": ("fp32",)})
            _compete(usable, make, source, selection, exact)
        return
    try:
        _compete(usable, make, source, selection, settings)
    except Untunable as error:
        copies = any(backend.needs == "module" for backend in usable)
        copied = copies and (selection.holder or selection.pending)
        if error.refusal.kind != "export" or (settings.modules and not copied):
            raise
        selection.report("export" if copied else "whole", "", "skipped", str(error))
        if not (_search_parts(source, samples, journal, selection) or copied):
            raise
        return
    if 0 < max((r.speedup or 0 for r in selection.reports), default=0) < settings.min_speedup:
        _search_parts(source, samples, journal, selection)


def _search_parts(
    source: ModuleSource, samples: Recording, journal: Journal, selection: Publishing
) -> bool:
    """False if there are none."""
    job = journal.job
    if job.settings.modules or not (parts := find_parts(source, samples, journal)):
        return False
    make = partial(PartsMaker, parts=parts, samples=samples, journal=journal, work=source.work)
    slowest = next(iter(parts.values()))[0].source
    # Layers are ranked by their harm to a graph's own outputs, and a part's are not the root's.
    settings = job.settings.model_copy(update={"search_time": 0})
    _compete(job.shared_backends(), make, slowest, selection, settings)
    return True


def _compete(
    usable: Sequence[Backend],
    make: Callable[[Backend], Maker],
    source: ModuleSource,
    selection: Publishing,
    settings: Settings,
) -> None:
    """The backends that wait for no export go first. Raises Untunable if the last have none."""
    ready = [backend for backend in usable if backend.needs == "module"]
    exporting = [b for form in ("program", "graph") for b in usable if b.needs == form]
    if ready:
        try:
            Pipeline(source, _makers(ready, make, selection), selection, settings).run(exporting)
        except Untunable as error:
            if not exporting:
                raise
            selection.report(ready[0].name, "", "skipped", str(error))
    if exporting:
        Pipeline(source, _makers(exporting, make, selection), selection, settings).run(ready)


def _makers(
    usable: Sequence[Backend], make: Callable[[Backend], Maker], selection: Publishing
) -> Iterator[Maker]:
    """An export that fails rules out only the backends that need it."""
    refused = {}
    for backend in usable:
        try:
            yield make(backend)
        except Untunable as error:
            if error.refusal.kind != "export":
                raise
            refused[backend.name] = error
        except Exception as error:
            if backend.needs == "graph" or is_out_of_memory(error):
                raise
            selection.failed(backend.name, "", error)
    if len(refused) == len(usable):
        raise next(iter(refused.values()))
    for name, why in refused.items():
        selection.report(name, "", "skipped", str(why))


def judge_again(samples: Recording, journal: Journal) -> Attempt:
    """Give the undecided candidates the rows recorded since. Nothing is built."""
    earlier, started = journal.earlier[samples.signature.id], time.time()
    selection = Publishing(samples, journal)
    for pending in earlier.pending:
        try:
            folder = journal.store.fetch(pending.route.artifact)
        except Damaged as error:
            selection.report(pending.route.label, pending.route.precision, "failed", str(error))
            continue
        exam = Exam(pending.evidence, set(pending.judged), saturation=pending.route.saturation)
        selection.enter(pending.route, folder, None, exam)
        kept = selection.pending[-1:]
        if kept and kept[0].route.id == pending.route.id and exam.judged == set(pending.judged):
            # Its guards turn the fresh rows away, and each try costs a load of the model.
            again = kept[0].but(stalls=pending.stalls + 1)
            selection.pending[-1:] = [again] if again.stalls < MOST_FAILURES else []
    outcome, reason = selection.result()
    selection.close()
    return earlier.but(
        outcome=outcome, reason=reason, pending=selection.still_pending(), judged=started
    )


def _traffic(samples: Recording, routes: Sequence[Route]) -> Window:
    """The traffic that this build saw, and how much of it these routes turn away."""
    mix = samples.mix()

    def outside(route: Route) -> float:
        only = route.padding if backends.get(route.backend).refuses_ranges() else None
        taken = (s for s in mix if route.envelope.admits(s) and (not only or only.bucket(s)))
        return max(0.0, 1 - sum(mix[shapes] for shapes in taken) / sum(mix.values()))

    unusual = max((samples.share_outside(route.envelope.limits) for route in routes), default=0.0)
    misses = {
        OUTSIDE_PROFILES: max(map(outside, routes), default=0.0),
        OUTSIDE_RANGE: min(1.0, samples.absurd_share + unusual),
    }
    calls = samples.counted_calls()
    return Window(calls=calls, mix=class_shares(mix), misses=misses, start=time.time())
