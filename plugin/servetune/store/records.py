"""What builders and workers write down about their own work."""

from __future__ import annotations

import time
from typing import Literal

from servetune.accuracy.evidence import Evidence
from servetune.data import Data
from servetune.errors import Refusal
from servetune.machine import Process
from servetune.store.manifests import OTHER_RELEASES, Artifact, Current, Route
from servetune.traffic.drift import Window
from servetune.traffic.envelope import Envelope
from servetune.traffic.layout import Dims, Layout

_BUILDS = 20
_EVENTS = 200
_SILENCE = 60  # seconds after which a process that cannot be seen counts as gone

BuildOutcome = Literal["published", "undecided", "kept", "failed", "skipped", "refused"]
"""A build has the first of these that any of its signatures has."""


class CandidateReport(Data):
    signature: str
    module: str
    label: str
    precision: str
    verdict: Literal["pass", "refuse", "undecided", "failed", "skipped"]
    reason: str
    speedup: float | None = None
    """Over the original."""
    latency_ms: float | None = None
    rows: int = 0
    figures: dict[str, float] = {}
    published: bool = False
    too_slow: bool = False
    rival: str = ""
    """The label of what served during its race, unless that was the original."""
    over_rival: float | None = None


class Build(Data):
    trigger: str
    started: float
    finished: float = 0.0
    outcome: BuildOutcome = "failed"
    reason: str = ""
    candidates: tuple[CandidateReport, ...] = ()


class Event(Data):
    time: float
    what: str


class Export(Data):
    """A signature's ONNX graph, and the calls for which it is right."""

    artifact: Artifact
    asked: Layout
    """The axes that were meant to vary; the envelope has those that do."""
    envelope: Envelope
    bounds: dict[str, tuple[int, int]]
    outputs: tuple[Dims, ...]
    exact: bool = False
    """False of an earlier release's, which may lack a tiny constant."""


class Pending(Data):
    """An undecided candidate, to be judged again on fresh rows."""

    route: Route
    evidence: Evidence
    judged: tuple[int, ...]
    """The hashes of the rows that the evidence holds."""
    stalls: int = 0
    """Judgings in a row that added no row to it."""


class Attempt(Data):
    """The latest try at tuning one signature."""

    time: float = 0.0
    outcome: BuildOutcome = "failed"
    reason: str = ""
    final: bool = False
    """Another try would end the same way."""
    refusal: Refusal | None = None
    setbacks: int = 0
    """Tries in a row that ended with nothing lasting."""
    traffic: Window = Window()
    export: Export | None = None
    pending: tuple[Pending, ...] = ()
    judged: float = 0.0
    """When the pending candidates last saw new samples."""
    scarce: int | None = None
    """The rows that it had, if they were fewer than `min_samples`."""
    since: float = 0.0
    only_since: bool = False
    """Which samples it was built from, as in a `Task`. Its candidates are judged on the like."""


class Ledger(Data):
    """The builds of one fingerprint on one kind of hardware."""

    runs: int = 0
    """Counts the starts and ends of builders. An order made before the latest is out of date."""
    job: str = ""
    """The latest builder's job, which another node may take up again."""
    archive: Artifact | None = None
    """The model's folder, for builders on other nodes."""
    running: Build | None = None
    """Still set, with no lease held, if the builder was killed."""
    builds: tuple[Build, ...] = ()
    attempts: dict[str, Attempt] = {}
    hardware: str = ""
    """With which releases the `attempts` were made."""
    shelved: dict[str, dict[str, Attempt]] = {}
    """The attempts with other releases, by their `hardware`."""
    rebuilds: int = 0
    """The operator's requests that have been taken up."""
    events: tuple[Event, ...] = ()

    def seen_by(self, hardware: str, current: Current) -> Ledger:
        """With the attempts of such a worker. A route that it can run stands for one of its own."""
        if self.hardware in ("", hardware):
            return self.but(hardware=hardware)
        seen = current.seen_by(hardware)
        shared = {
            key: attempt.but(outcome="kept", final=False, refusal=None, pending=())
            for key, attempt in self.attempts.items()
            if seen.route(key)
        }
        latest = {key: attempt.but(export=None) for key, attempt in self.attempts.items()}
        shelved = self.shelved | {self.hardware: latest}
        attempts = shared | shelved.pop(hardware, {})
        kept = dict(list(shelved.items())[-OTHER_RELEASES:])
        return self.but(hardware=hardware, attempts=attempts, shelved=kept)

    def finishing(self, build: Build) -> Ledger:
        return self.but(running=None, builds=(*self.builds, build)[-_BUILDS:])

    def noting(self, what: str) -> Ledger:
        return self.but(events=(*self.events, Event(time=time.time(), what=what))[-_EVENTS:])


class Presence(Data):
    """A document that a process renews while it lives."""

    process: Process
    seen: float

    def alive(self) -> bool:
        alive = self.process.alive()
        return time.time() - self.seen < _SILENCE if alive is None else alive


class Lease(Presence):
    token: str
    job: str = ""
    trigger: str
    stage: str = "starting"
    released: bool = False

    def alive(self) -> bool:
        return not self.released and super().alive()


class Stamp(Data):
    time: float = 0.0


class Elsewhere(Data):
    """Left in the default store by a model whose settings name another."""

    home: str


class Origin(Data):
    """What a target's id is made of."""

    fingerprint: str
    weights: str
    torch: str
    machine: str
    gate: str
    padding_unused: bool


class RequestTimes(Data):
    """Medians over the latest of a worker's timed requests, inside the handler."""

    before_ms: float
    """With each call of an engine counted as so many times longer as its race found."""
    after_ms: float
    preprocessing_share: float
    module_share: float
    postprocessing_share: float


class Heartbeat(Presence):
    """What one worker serves, and why."""

    id: str
    started: float
    version: str
    replica: str = "local"
    """The same for the workers of one server."""
    model_dir: str = ""
    target: str | None = None
    hardware: str = ""
    origin: Origin | None = None
    mode: str = "auto"
    engine: str | None = None
    reloads: int = 0
    purges: int = 0
    followed: int | None = None
    """The number of the latest `current` that it has acted on."""
    problem: str | None = None
    """Why this worker is not tuned, if waiting will not help."""
    refusal: Refusal | None = None
    """The same as a value, if the user's code or settings are the cause."""
    why: str = "Starting."
    baked: str = ""
    """Why the archive's engine does not serve, or not yet."""
    on_probation: bool = False
    log: str = ""
    """The file that its builders and its refusals are written to."""
    request: RequestTimes | None = None
    rows: int = 0
    calls: int = 0
    engine_calls: int = 0
    fallbacks: dict[str, int] = {}
    faults: dict[str, int] = {}
    shadow_rows: int = 0
    shadow_figures: dict[str, float] = {}
    closed: bool = False
    """Whether it has stopped tuning, though its process may live on."""

    def alive(self) -> bool:
        return not self.closed and super().alive()
