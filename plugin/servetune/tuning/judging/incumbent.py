"""The route that serves now, put to the gate again before any candidate is set against it."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from servetune.accuracy.verdict import DECISIVE_ROWS, RULES, proves_outcomes
from servetune.backends.onnx.rewriting import NEGLIGIBLE
from servetune.errors import Conflict, Damaged, StoreError, one_line
from servetune.model.memory import TooLittleMemory, is_out_of_memory
from servetune.model.route import LoadedRoute
from servetune.store.manifests import Ban, Current, Route
from servetune.tuning.job.journal import Journal
from servetune.tuning.judging.gate import QUICK_ROWS, Exam, Gate
from servetune.tuning.original.recording import Recording
from servetune.tuning.shapes.padding_proofs import within_proof

log = logging.getLogger("servetune")


def load(route: Route, folder: Path, samples: Recording, journal: Journal) -> LoadedRoute:
    job = journal.job
    loaded = LoadedRoute(
        route, folder, samples.original.device, job.threads, job.settings.engine_memory
    )
    loaded.warm()
    return loaded


class Incumbent:
    def __init__(self, samples: Recording, journal: Journal, gate: Gate) -> None:
        self._samples, self._journal, self._gate = samples, journal, gate
        self.loaded: LoadedRoute | None = None
        """Set if it is the one to beat."""
        self.unfit: str | None = None
        """Why it may serve only until this build ends."""
        self.route = self._published()
        if self.route:
            journal.stage(f"checking {self.route.label} again")
            self.loaded = self._load(self.route)
        if self.loaded and not journal.judging:
            self._examine(self.loaded)

    def _published(self) -> Route | None:
        current = self._journal.store.current() or Current()
        return current.seen_by(self._journal.job.hardware).route(self._samples.signature.id)

    def _load(self, route: Route) -> LoadedRoute | None:
        try:
            folder = self._journal.store.fetch(route.artifact)
            return load(route, folder, self._samples, self._journal)
        except Damaged as error:
            self.withdraw(str(error), "damaged")
        except (Conflict, StoreError, OSError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise TooLittleMemory("there is no room to load the engine that serves.") from error
            log.exception("The engine that serves cannot be loaded.")
            self.unfit = f"it cannot be loaded ({one_line(error)})."
        return None

    def _examine(self, loaded: LoadedRoute) -> None:
        route, exam = loaded.route, Exam()
        outdated = route.gated < RULES
        if outdated:
            loaded.take(route := self._brought_up_to_date(route))
            verdict = self._gate.examine(loaded, exam)
        else:
            verdict = self._gate.examine(loaded, exam, 2 * QUICK_ROWS, as_served=True)
        if verdict.outcome == "refuse":
            self.withdraw(f"on new samples, {verdict.reason}.", for_good=True)
        elif not outdated:
            return
        elif lack := self._lack(loaded):
            self.unfit = f"it was built {lack}."
        elif verdict.outcome == "pass" or self._may_wait(exam):
            gated = RULES if verdict.outcome == "pass" else route.gated
            self.route = self._gate.certified(route, exam, verdict).but(gated=gated)
            self._journal.certify(self.route)
            loaded.take(self.route)
            return
        else:
            self.unfit = f"under this release's rules, {verdict.reason}."
        loaded.close()
        self.loaded = None

    def _may_wait(self, exam: Exam) -> bool:
        """For more rows: it has passed the limits on means before, and no outcome is in doubt."""
        early = exam.evidence.rows < DECISIVE_ROWS and self._samples.has_room(2)
        return early and proves_outcomes(exam.evidence, self._gate.settings)

    def _brought_up_to_date(self, route: Route) -> Route:
        apart = _is_dynamic(route) and self._samples.runs_row_by_row
        return within_proof(route, self._samples).but(row_by_row=apart)

    def _lack(self, loaded: LoadedRoute) -> str | None:
        route = loaded.route
        if _adds_tiny_constant(self._samples):
            return "from an export that left out a tiny constant"
        if route.cut and not route.fillers:
            return "to cut padding, which no sample has"
        if _is_dynamic(route):
            return None if route.row_by_row else "with one scale for all the rows of a batch"
        if route.precision in ("int8", "fp8") and not loaded.measures_saturation:
            return "with no guard against saturation"
        return None

    def withdraw(
        self,
        reason: str,
        kind: Literal["withdrawn", "damaged"] = "withdrawn",
        for_good: bool = False,
    ) -> None:
        """Take the route out of service, unless another has taken its place."""
        current = self._journal.store.current() or Current()
        route, now = self.route, self._published()
        if route and now and now.id == route.id and current.published:
            ban = Ban(
                engine=current.published,
                kind=kind,
                reason=reason,
                time=time.time(),
                artifacts=(route.artifact.id,) if for_good else (),
                faulty={route.signature.id: route.id},
            )
            self._journal.store.ban(ban)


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
