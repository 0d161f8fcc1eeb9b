"""The selection in a builder: against what serves now, and with its winner published."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from servetune.accuracy.verdict import DECISIVE_ROWS, RULES, proves_outcomes
from servetune.backends.onnx.rewriting import NEGLIGIBLE
from servetune.errors import Conflict, Damaged, StoreError, one_line
from servetune.model.generators import steps_of
from servetune.model.memory import TooLittleMemory, is_out_of_memory
from servetune.model.route import LoadedRoute
from servetune.settings import GateSettings
from servetune.store.manifests import Ban, Current, Route
from servetune.store.records import CandidateReport
from servetune.tuning.job.journal import Journal
from servetune.tuning.judging.gate import QUICK_ROWS, Exam, Gate
from servetune.tuning.judging.selection import Selection
from servetune.tuning.original.recording import Recording
from servetune.tuning.shapes.padding_proofs import within_proof

_CLEARLY_SLOWER = 1.1

log = logging.getLogger("servetune")


def load(route: Route, folder: Path, samples: Recording, journal: Journal) -> LoadedRoute:
    job, original = journal.job, samples.original
    memory = job.settings.engine_memory
    loaded = LoadedRoute(route, folder, original.device, job.threads, memory, original.module)
    loaded.warm()
    return loaded


class Publishing(Selection):
    """Making one puts the route that serves now to the gate again."""

    samples: Recording

    def __init__(self, samples: Recording, journal: Journal) -> None:
        job, self._journal = journal.job, journal
        module = samples.signature.module
        gate, rest = Gate(samples, self._limits(module)), job.rest.get(module, 0)
        super().__init__(gate, job.settings, job.threads, journal.stage, rest)
        self._unfit: str | None = None
        """Why what serves may do so only until this build ends."""
        self._serving = self._in_store()
        if self._serving:
            self.stage(f"checking {self._serving.label} again")
            self.holder = self._load_serving(self._serving)
        if self.holder and not journal.judging:
            self._examine_again(self.holder)
        self._same_build = journal.judging and self.holder is not None

    def _limits(self, module: str) -> GateSettings:
        """An encoder and its steps may together change only the allowed share of outputs."""
        current, limits = self._current(), self._journal.job.settings.gate
        engine = current.engine(current.published)
        kept = [
            route.figures.get("same_sequences", 1.0)
            for route in (engine.routes if engine else ())
            if route.signature.module != module
            and steps_of(route.signature.module) == steps_of(module)
        ]
        least = min(1.0, limits.min_same_sequences + (1 - min(kept, default=1.0)))
        return limits.model_copy(update={"min_same_sequences": least})

    def _load(self, route: Route, folder: Path) -> LoadedRoute:
        return load(route, folder, self.samples, self._journal)

    def _keep(self, route: Route, folder: Path) -> None:
        if not self._journal.judging:
            self._journal.store.put_artifact(folder, route.artifact)

    def _publish(self, route: Route) -> bool:
        return self._journal.publish(route)

    def _is_banned(self, route: Route) -> bool:
        return self._journal.is_banned(route)

    def may_share(self, one: Route, other: Route) -> bool:
        """The pair is made at the end of a build, and both must be of it."""
        plain = not (one.parts or other.parts or self._journal.judging)
        fits = one.artifact.size + other.artifact.size <= self._settings.engine_memory
        return plain and fits and self._same_build and one.id != other.id

    def _tell(self, report: CandidateReport) -> None:
        self._journal.report(report)

    def dismiss_incumbent(self) -> None:
        """After the last candidate: withdraw what serves, if it is unfit or slow by now."""
        reason, holder = self._unfit, self.holder
        if holder and not self.published and self._settings.min_speedup >= 1:
            original, engine = self._race(holder).results()
            if np.quantile(engine / original, 0.05) > _CLEARLY_SLOWER:
                reason = f"it takes {engine[0] / original[0]:.1f} times as long as the original."
                holder.close()
                self.holder = None
        if reason and not self.published:
            self._withdraw(reason)

    @property
    def is_outdated(self) -> bool:
        """Whether what serves is still to be decided under today's rules."""
        return self.holder is not None and self.holder.route.gated < RULES

    def _current(self) -> Current:
        return (self._journal.store.current() or Current()).seen_by(self._journal.job.hardware)

    def _in_store(self) -> Route | None:
        return self._current().route(self.samples.signature.id)

    def _load_serving(self, route: Route) -> LoadedRoute | None:
        try:
            folder = self._journal.store.fetch(route.artifact)
            return self._load(route, folder)
        except Damaged as error:
            self._withdraw(str(error), "damaged")
        except (Conflict, StoreError, OSError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise TooLittleMemory("there is no room to load the engine that serves.") from error
            log.exception("The engine that serves cannot be loaded.")
            self._unfit = f"it cannot be loaded ({one_line(error)})."
        return None

    def _examine_again(self, loaded: LoadedRoute) -> None:
        route, exam = loaded.route, Exam()
        outdated = route.gated < RULES
        if outdated:
            loaded.take(route := _brought_up_to_date(route, self.samples))
            verdict = self._gate.examine(loaded, exam)
        else:
            verdict = self._gate.examine(loaded, exam, 2 * QUICK_ROWS, as_served=True)
        if verdict.outcome == "refuse":
            self._withdraw(f"on new samples, {verdict.reason}.", for_good=True)
        elif not outdated:
            return
        elif lack := _lack(loaded, self.samples):
            self._unfit = f"it was built {lack}."
        elif verdict.outcome == "pass" or self._may_wait(exam):
            gated = RULES if verdict.outcome == "pass" else route.gated
            self._serving = self._gate.certified(route, exam, verdict).but(gated=gated)
            self._journal.certify(self._serving)
            loaded.take(self._serving)
            return
        else:
            self._unfit = f"under this release's rules, {verdict.reason}."
        loaded.close()
        self.holder = None

    def _may_wait(self, exam: Exam) -> bool:
        """For more rows: it has passed the limits on means before, and no outcome is in doubt."""
        early = exam.evidence.rows < DECISIVE_ROWS and self.samples.has_room(2)
        return early and proves_outcomes(exam.evidence, self._gate.settings)

    def _withdraw(
        self,
        reason: str,
        kind: Literal["withdrawn", "damaged"] = "withdrawn",
        for_good: bool = False,
    ) -> None:
        """Take the route out of service, unless another has taken its place."""
        current = self._journal.store.current() or Current()
        route, now = self._serving, self._in_store()
        if route and now and now.id == route.id and current.published:
            ban = Ban(
                engine=current.published,
                kind=kind,
                reason=reason,
                time=time.time(),
                artifacts=route.artifacts if for_good else (),
                faulty={route.signature.id: route.id},
            )
            self._journal.store.ban(ban)


def _brought_up_to_date(route: Route, samples: Recording) -> Route:
    apart = _is_dynamic(route) and samples.runs_row_by_row
    return within_proof(route, samples).but(row_by_row=apart)


def _lack(loaded: LoadedRoute, samples: Recording) -> str | None:
    route = loaded.route
    if len(route.whole) > 1:  # no pair is as old as any of these
        return None
    if _adds_tiny_constant(samples):
        return "from an export that left out a tiny constant"
    if route.cut and not route.fillers:
        return "to cut padding, which no sample has"
    if _is_dynamic(route):
        return None if route.row_by_row else "with one scale for all the rows of a batch"
    if route.precision in ("int8", "fp8") and not loaded.measures_saturation:
        return "with no guard against saturation"
    return None


def _adds_tiny_constant(samples: Recording) -> bool:
    """Exports from the time of the first rules dropped it, but for TorchScript's."""
    found: list[object] = []

    class Sums(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func.overloadpacket.__name__.rstrip("_") in ("add", "sub"):
                scalars = (a for a in args[:2] if not isinstance(a, torch.Tensor) or not a.ndim)
                found.extend(scalar for scalar in scalars if 0 < abs(scalar) <= NEGLIGIBLE)
            return func(*args, **(kwargs or {}))

    if not isinstance(samples.original.module, torch.jit.ScriptModule):
        inputs = next(call.inputs for call in samples.calls if samples.reference(call))
        with Sums():
            samples.original(inputs)
    return bool(found)


def _is_dynamic(route: Route) -> bool:
    """Of a route from the first rules, which only its label can tell."""
    return route.label.startswith(("int8-dynamic", "int8-smoothed"))
