"""What `try` has found, and its JSON document."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from servetune.control.trying.bodies import Body
from servetune.control.trying.measuring import Side
from servetune.control.trying.preflight import said
from servetune.control.trying.responses import Difference, difference
from servetune.control.trying.search import Result, Server
from servetune.control.trying.server_tuning import Found
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.client import Reply
from servetune.quantities import rounded

_EXAMPLES = 5


class Pair(NamedTuple):
    """A request that both archives have answered."""

    body: Body
    before: Reply
    after: Reply
    change: Difference | None


@dataclass
class Outcome:
    requests: int
    status: dict[str, Any] = field(default_factory=dict)
    """Of the copy that was tuned."""
    notes: list[str] = field(default_factory=list)
    failures: list[tuple[Body, Reply]] = field(default_factory=list)
    """With ServeTune, of requests that the plain archive answers."""
    refused: dict[Body, Reply] = field(default_factory=dict)
    """By the plain archive too."""
    search: Found | None = None
    baked: Path | None = None
    clients: int = 1
    before: Side = field(default_factory=Side)
    after: Side = field(default_factory=Side)
    pairs: list[Pair] = field(default_factory=list)

    def note_failure(self, body: Body, plain: Reply, wrapped: Reply) -> None:
        if plain.status == 200:
            self.failures.append((body, wrapped))
        else:
            self.refused.setdefault(body, plain)

    def compare(
        self, bodies: Sequence[Body], before: Side, after: Side, clients: int, tolerance: float
    ) -> None:
        """The sides have had `bodies` round and round. Responses are those of the first round."""
        self.before, self.after, self.clients = before, after, clients
        for at, (old, new) in enumerate(zip(before.replies, after.replies)):
            body = bodies[at % len(bodies)]
            if (old.status, new.status) != (200, 200):
                self.note_failure(body, old, new)
            elif at < len(bodies):
                self.pairs.append(Pair(body, old, new, difference(old.body, new.body, tolerance)))
        if not self.pairs:
            raise ServeTuneError(
                f"No request was answered by both archives: {said(before.replies[0])} and "
                f"{said(after.replies[0])} Run again with --keep DIR, and read its logs."
            )

    def document(self) -> dict[str, Any]:
        before, after = self.before.figures(), self.after.figures()
        changed = [(pair.body, pair.change) for pair in self.pairs if pair.change]
        changed.sort(key=lambda found: found[1].numeric)
        notes = list(self.notes)
        for body, reply in list(self.refused.items())[:1]:
            notes.append(
                f"Left out, since the plain archive refuses them: {len(self.refused)} requests, "
                f"such as {body.source} with {said(reply)}"
            )
        return {
            "requests": self.requests,
            "compared": len(self.pairs),
            "failed": len(self.failures),
            "refused": len(self.refused),
            "clients": self.clients,
            "speedup": round(before["p50_ms"] / after["p50_ms"], 3),
            "before": before,
            "after": after,
            "stages_ms": self.after.stages(),
            "changed": round(len(changed) / len(self.pairs), 4),
            "changed_labels": round(sum(not c.numeric for _, c in changed) / len(self.pairs), 4),
            "examples": [{"request": b.shown, **c._asdict()} for b, c in changed[:_EXAMPLES]],
            "engine": self.status["engine"],
            "engine_share": self.after.engine_share(),
            "why": self.why,
            "server": self.search and _searched(self.search),
            "baked": self.baked and str(self.baked),
            "notes": notes,
        }

    @property
    def why(self) -> str:
        """What the build ended with. The status's own figures are of the requests recorded."""
        builds = self.status["builds"]
        if self.status["engine"] and builds:
            reason: str = builds[-1]["reason"]
            return reason + " More requests may decide it." * (" is undecided: " in reason)
        return str(self.status["why"]).partition(" Log: ")[0]

    def faults(self, min_speedup: float | None, bake: Path | None) -> list[str]:
        """Why the command is to fail."""
        found, document = [], self.document()
        for body, reply in self.failures[:1]:
            found.append(
                f"{len(self.failures)} requests failed that the plain archive answers, such as "
                f"{body.source} with {said(reply)} Run again with --keep DIR, and read its logs."
            )
        if min_speedup is not None and document["speedup"] < min_speedup:
            found.append(f"The speed-up is {document['speedup']:g}, under {min_speedup:g}.")
        limit = self.search and self.search.space.p99_ms
        if limit and (p99 := document["after"]["p99_ms"]) > limit:
            found.append(
                f"p99 is {rounded(p99, 4)} ms, over {limit:g}. Raise --p99, or lower --clients."
            )
        if bake and not self.baked:
            found.append(f"{bake} was not written{'' if self.failures else ': no engine won'}.")
        return found


def _searched(found: Found) -> dict[str, Any]:
    def trial(server: Server, tried: dict[Server, Result]) -> dict[str, Any]:
        return server._asdict() | tried[server]._asdict()

    return {
        "best": trial(found.best, found.tried),
        "plain_best": trial(found.plain_best, found.plain_tried),
        "tried": [trial(server, found.tried) for server in found.tried],
    }
