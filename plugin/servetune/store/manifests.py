"""What is published: routes, engines, and the document that says which one serves."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from servetune.accuracy.rules import Rule
from servetune.data import Data, digest
from servetune.traffic.envelope import Envelope
from servetune.traffic.layout import Dims
from servetune.traffic.padding import Padding
from servetune.traffic.signature import Signature

ORIGINAL = "original"
_HISTORY = 8
_BANS = 64

FileName = Annotated[str, Field(pattern=r"^([^./][^/]*)?$")]


class Artifact(Data):
    """A folder of files in the store, with the SHA-256 of each."""

    id: FileName
    files: dict[FileName, str]
    size: int


class Outputs(Data):
    """What the original returns for one signature."""

    structure: str
    """A digest of the containers, constants, dtypes and ranks."""
    dtypes: tuple[str, ...]
    rules: tuple[Rule, ...]
    batched: bool
    mask: int | None
    """The input that marks padding."""


class Cut(Data):
    """Cut the positions that the mask marks as padding in every row."""

    mask: int
    axis: str
    shortest: int
    outputs: tuple[Dims, ...] = ()
    """The outputs' shapes, if any has the axis and must be filled up again with zeros."""


class Route(Data):
    """How the calls of one signature are served."""

    signature: Signature
    label: str
    backend: str
    precision: str
    artifact: Artifact
    envelope: Envelope
    outputs: Outputs
    cut: Cut | None = None
    padding: Padding | None = None
    tolerance: float = 0.5
    """The distance from the original that a spot check allows."""
    figures: dict[str, float] = {}
    rows: int = 0
    original_ms: float = 0.0
    engine_ms: float = 0.0

    @property
    def speedup(self) -> float:
        return self.original_ms / self.engine_ms if self.engine_ms else 0.0

    @property
    def id(self) -> str:
        """The same for routes that give the same answers to the same calls."""
        return digest(self.signature.id, self.artifact.id, self.envelope, self.cut, self.padding)


class Engine(Data):
    """A set of routes, the busiest first, that is adopted as one."""

    id: str
    routes: tuple[Route, ...]
    published: float

    def route(self, signature: str) -> Route | None:
        return next((route for route in self.routes if route.signature.id == signature), None)


class Ban(Data):
    """Why an engine was taken out of service."""

    engine: str
    kind: Literal["rollback", "withdrawn", "damaged"]
    reason: str
    time: float
    artifacts: tuple[str, ...] = ()
    """Never published again, unless an operator asks for a rebuild."""
    recipes: tuple[tuple[str, str], ...] = ()
    """Likewise, by signature and label: a second TensorRT build gives other bytes."""


class Current(Data):
    """What serves one fingerprint on one kind of hardware. Changed by compare-and-swap."""

    number: int = 0
    published: str | None = None
    engines: tuple[Engine, ...] = ()
    """Newest first: the published one, and those that can be pinned or rolled back to."""
    pin: str | None = None
    bans: tuple[Ban, ...] = ()
    reloads: int = 0
    rebuilds: int = 0
    purges: int = 0
    builder: str | None = None
    """The token of the only lease that may publish."""

    def engine(self, engine_id: str | None) -> Engine | None:
        return next((engine for engine in self.engines if engine.id == engine_id), None)

    def serving(self, mode: str = "auto") -> Engine | None:
        return self.engine(self.pin or (self.published if mode == "auto" else None))

    def is_blank(self) -> bool:
        """Whether nothing has been decided."""
        return not (self.engines or self.bans or self.pin)

    def banned(self, engine_id: str) -> bool:
        return any(ban.engine == engine_id for ban in self.bans)

    def publishing(self, route: Route, now: float, order: list[str]) -> Current:
        """With `route` added to the published engine. `order` has the busiest signature first."""
        before = self.engine(self.published)
        routes = {r.signature.id: r for r in (*(before.routes if before else ()), route)}
        ranked = [routes[key] for key in dict.fromkeys([*order, *routes]) if key in routes]
        engine = Engine(
            id=digest(sorted(r.id for r in ranked)), routes=tuple(ranked), published=now
        )
        older = [e for e in self.engines if e.id != engine.id]
        kept = [e for i, e in enumerate(older) if i < _HISTORY - 1 or e.id == self.pin]
        return self.but(
            published=engine.id,
            engines=(engine, *kept),
            bans=tuple(ban for ban in self.bans if ban.engine != engine.id),
        )

    def banning(self, ban: Ban) -> Current:
        """With an engine out of service. A rollback goes to the one before, all else to none."""
        ids = [engine.id for engine in self.engines]
        older = ids[ids.index(ban.engine) + 1 :] if ban.engine in ids else []
        successor = next((i for i in older if ban.kind == "rollback" and not self.banned(i)), None)
        published, pin = successor if self.published == ban.engine else self.published, self.pin
        if pin == ban.engine:  # never back to an engine that the operator pinned away from
            pin = None if published in (None, successor) else successor or ORIGINAL
        bans = (*(b for b in self.bans if b.engine != ban.engine), ban)
        return self.but(
            published=published,
            pin=pin,
            bans=bans[-_BANS:],
        )
