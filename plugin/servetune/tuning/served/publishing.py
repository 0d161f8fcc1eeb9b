"""The selection in a builder: against what serves now, and with its winner published."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from servetune.accuracy.verdict import RULES
from servetune.model.route import LoadedRoute
from servetune.store.manifests import Route
from servetune.store.records import CandidateReport
from servetune.tuning.job.journal import Journal
from servetune.tuning.judging.gate import Gate
from servetune.tuning.judging.incumbent import Incumbent, load
from servetune.tuning.judging.selection import Selection
from servetune.tuning.original.recording import Recording

_CLEARLY_SLOWER = 1.1


class Publishing(Selection):
    samples: Recording

    def __init__(self, samples: Recording, journal: Journal) -> None:
        job, self._journal = journal.job, journal
        gate, rest = Gate(samples, job.settings.gate), job.rest.get(samples.signature.module, 0)
        super().__init__(gate, job.settings, job.threads, journal.stage, rest)
        self._incumbent = Incumbent(samples, journal, gate)
        self.holder = self._incumbent.loaded
        self._same_build = journal.judging and self.holder is not None

    def _load(self, route: Route, folder: Path) -> LoadedRoute:
        return load(route, folder, self.samples, self._journal)

    def _keep(self, route: Route, folder: Path) -> None:
        if not self._journal.judging:
            self._journal.store.put_artifact(folder, route.artifact)

    def _publish(self, route: Route) -> bool:
        return self._journal.publish(route)

    def _is_banned(self, route: Route) -> bool:
        return self._journal.is_banned(route)

    def _tell(self, report: CandidateReport) -> None:
        self._journal.report(report)

    def dismiss_incumbent(self) -> None:
        """After the last candidate: withdraw what serves, if it is unfit or slow by now."""
        reason, holder = self._incumbent.unfit, self.holder
        if holder and not self.published and self._settings.min_speedup >= 1:
            original, engine = self._race(holder).results()
            if np.quantile(engine / original, 0.05) > _CLEARLY_SLOWER:
                reason = f"it takes {engine[0] / original[0]:.1f} times as long as the original."
                holder.close()
                self.holder = None
        if reason and not self.published:
            self._incumbent.withdraw(reason)

    @property
    def is_outdated(self) -> bool:
        """Whether what serves is still to be decided under today's rules."""
        return self.holder is not None and self.holder.route.gated < RULES
