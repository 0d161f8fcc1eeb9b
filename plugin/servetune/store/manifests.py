"""What is published: routes, engines, and the document that says which one serves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from servetune.accuracy.rules import Rule
from servetune.data import Data, digest
from servetune.traffic.envelope import Envelope
from servetune.traffic.layout import Dims
from servetune.traffic.padding import Padding
from servetune.traffic.signature import Signature

ORIGINAL = "original"
ENOUGH_COVERAGE = 0.95
_HISTORY = 8
_BANS = 64
OTHER_RELEASES = 2
"""For how many releases, beside a builder's own, routes and attempts are kept."""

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


class Part(Data):
    """One way of calling a descendant of the root, and the engine that answers it."""

    path: str
    """Empty for each of two engines that answer the root's own calls, the small ones first."""
    route: Route
    """Its files are among the root's, each with the part's number and a dot before its name."""
    result: Any
    """The structure of what it returns, from `model.structure.describe`."""


class Route(Data):
    """How the calls of one signature are served."""

    signature: Signature
    label: str
    backend: str
    release: str = ""
    """The backend's, or each engine's with commas between. If empty, `Current.release` says."""
    precision: str
    artifact: Artifact
    envelope: Envelope
    outputs: Outputs
    cut: Cut | None = None
    padding: Padding | None = None
    parts: tuple[Part, ...] = ()
    """Engines answer for these, and the root's own code for the rest."""
    fillers: tuple[float | None, ...] = ()
    """For each input, the value that it had wherever a cut was proved, if there was just one."""
    run_cost: int = 0
    """If set, a batch is split by length, and each part cut. A run costs so many positions."""
    trailing_padding: bool = False
    """Adding padding was proved only for masks whose real positions come first."""
    row_by_row: bool = False
    """The engine's rows would share their scales, so each is run by itself."""
    gated: int = 1
    """Under which `RULES`."""
    saturation: tuple[float, ...] = ()
    """For each end of each statically quantized activation, the most that the gate saw."""
    margin_errors: dict[str, float] = {}
    """For each reading, the most that the gate saw a margin change."""
    distance: float = 0.0
    """From the original's answers: the mean over the gate's rows, for the worst output."""
    close_share: float = 0.0
    """Of the gate's calls, those with a margin within the error."""
    rows_apart: bool = False
    """The original was proved to answer a row alone as it does in a batch."""
    tolerance: float = 0.5
    """The distance from the original that a spot check allows."""
    figures: dict[str, float] = {}
    rows: int = 0
    original_ms: float = 0.0
    engine_ms: float = 0.0
    coverage: float | None = None
    """Of the calls that it was built from, the share that its profiles and limits take."""
    uncovered: str = ""
    """Why that is not enough, and the remedy."""

    @property
    def speedup(self) -> float:
        return self.original_ms / self.engine_ms if self.engine_ms else 0.0

    @property
    def whole(self) -> tuple[Route, ...]:
        """The routes that answer whole calls: itself, or its two for small and for large ones."""
        return tuple(part.route for part in self.parts if not part.path) or (self,)

    @property
    def artifacts(self) -> tuple[str, ...]:
        """The ids by which it is banned. A pair and its two engines stand or fall together."""
        return tuple(dict.fromkeys(route.artifact.id for route in (self, *self.whole)))

    @property
    def id(self) -> str:
        """The same for routes that give the same answers to the same calls."""
        parts = self.signature.id, self.artifact.id, self.envelope, self.cut, self.padding
        inner = [part.route.id for part in self.parts]
        return digest(*parts, *filter(None, (self.release, self.run_cost > 0, inner)))


class Engine(Data):
    """A set of routes, the busiest first. Of a signature's, a worker takes the first it can run."""

    id: str
    routes: tuple[Route, ...]
    published: float

    @classmethod
    def of(cls, routes: Sequence[Route], now: float) -> Engine:
        return cls(id=digest(sorted(r.id for r in routes)), routes=tuple(routes), published=now)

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
    faulty: dict[str, str] = {}
    """By signature, the routes that are to blame, if not all are. No rollback leads to one."""

    def concerns(self, signature: str) -> bool:
        return not self.faulty or signature in self.faulty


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
    release: str = ""
    """Of the routes that name none. Empty while only the target's id holds it."""

    def can_run(self, route: Route, hardware: str) -> bool:
        release = route.release or self.release
        at_hand = hardware.partition(" on ")[0].split(", ")
        return not release or all(each in at_hand for each in release.split(", "))

    def seen_by(self, hardware: str) -> Current:
        """With only the routes that such a worker takes. Never to be stored."""
        engines = []
        for engine in self.engines:
            taken: dict[str, Route] = {}
            for route in engine.routes:
                if self.can_run(route, hardware):
                    taken.setdefault(route.signature.id, route)
            if taken:
                engines.append(engine.but(routes=tuple(taken.values())))
        return self.but(engines=tuple(engines))

    def engine(self, engine_id: str | None) -> Engine | None:
        return next((engine for engine in self.engines if engine.id == engine_id), None)

    def route(self, signature: str) -> Route | None:
        """The published one."""
        engine = self.engine(self.published)
        return engine.route(signature) if engine else None

    def serving(self, mode: str = "auto") -> Engine | None:
        return self.engine(self.pin or (None if mode == "observe" else self.published))

    def is_blank(self) -> bool:
        """Whether nothing has been decided."""
        return not (self.engines or self.bans or self.pin)

    def banned(self, engine_id: str) -> bool:
        return any(ban.engine == engine_id for ban in self.bans)

    def publishing(self, route: Route, now: float, order: Sequence[str], hardware: str) -> Current:
        """With `route` in the published engine, in place of those that its builder can run.

        `order` has the busiest signature first.
        """
        before, key = self.engine(self.published), route.signature.id
        routes: dict[str, list[Route]] = {signature: [] for signature in order}
        for old in before.routes if before else ():
            routes.setdefault(old.signature.id, []).append(old)
        others = [old for old in routes.get(key, ()) if not self.can_run(old, hardware)]
        routes[key] = [*others[-OTHER_RELEASES:], route]
        return self._with(Engine.of([r for group in routes.values() for r in group], now))

    def _with(self, engine: Engine) -> Current:
        older = [e for e in self.engines if e.id != engine.id]
        kept = [e for i, e in enumerate(older) if i < _HISTORY - 1 or e.id == self.pin]
        bans = tuple(ban for ban in self.bans if ban.engine != engine.id)
        return self.but(published=engine.id, engines=(engine, *kept), bans=bans)

    def certifying(self, route: Route) -> Current:
        """With what the gate has found anew of a route, in every engine that has it."""
        engines = (
            e.but(routes=tuple(route if r.id == route.id else r for r in e.routes))
            for e in self.engines
        )
        return self.but(engines=tuple(engines))

    def banning(self, ban: Ban, instead: Route | None = None) -> Current:
        """With an engine out of service. Its routes that are not to blame serve on as another.

        `instead` stands in for the one to blame. A rollback of all goes to the sound engine before.
        """
        after, published, pin = self, self.published, self.pin
        if whole := ban.kind == "rollback" and not ban.faulty:
            before = self._sound_before(ban.engine)
            published, pin = (before if each == ban.engine else each for each in (published, pin))
        else:
            # After an earlier ban of the engine, the pin is on what that left of it.
            if pin == ban.engine or self.banned(ban.engine):
                after, pin = after._without(ban, pin, instead)
            after, published = after._without(ban, published, instead)
        if pin != self.pin and (whole or not pin):
            # Never back to an engine that the operator pinned away from.
            pin = None if published in (None, pin) else pin or ORIGINAL
        same = [b for b in after.bans if (b.engine, b.faulty) == (ban.engine, ban.faulty)]
        if same and same[0].kind != "rollback":
            ban = ban.but(artifacts=same[0].artifacts + ban.artifacts)
        bans = (*(b for b in after.bans if b not in same), ban)
        return after.but(published=published, pin=pin, bans=bans[-_BANS:])

    def _without(
        self, ban: Ban, engine_id: str | None, instead: Route | None
    ) -> tuple[Current, str | None]:
        """With what is left of an engine after a ban, and the id of that."""
        engine = self.engine(engine_id)
        if engine is None or not ban.faulty:
            return self, None if engine_id == ban.engine else engine_id
        swapped = (instead if r.id in ban.faulty.values() else r for r in engine.routes)
        left = {route.id: route for route in swapped if route}
        if tuple(left.values()) == engine.routes:
            return self, engine_id
        same = (e for e in self.engines if {route.id for route in e.routes} == left.keys())
        rest = next(same, Engine.of(list(left.values()), ban.time))
        return (self._with(rest), rest.id) if left else (self, None)

    def _older(self, engine_id: str) -> Sequence[Engine]:
        ids = [engine.id for engine in self.engines]
        return self.engines[ids.index(engine_id) + 1 :] if engine_id in ids else ()

    def _is_blamed(self, route: Route) -> bool:
        withdrawn = {a for ban in self.bans if ban.kind != "rollback" for a in ban.artifacts}
        faulty = {key for ban in self.bans for key in ban.faulty.values()}
        return route.id in faulty or not withdrawn.isdisjoint(route.artifacts)

    def _sound_before(self, engine_id: str) -> str | None:
        sound = (e for e in self._older(engine_id) if not any(map(self._is_blamed, e.routes)))
        return next((engine.id for engine in sound if not self.banned(engine.id)), None)

    def route_before(self, engine_id: str, route: Route) -> Route | None:
        """The sound route that a signature had before this one of an engine."""
        condemned = {ban.engine for ban in self.bans if not ban.faulty}
        older = (
            e.route(route.signature.id) for e in self._older(engine_id) if e.id not in condemned
        )
        return next((r for r in older if r and r.id != route.id and not self._is_blamed(r)), None)
