"""Writes each signature's samples and shape counts to the store, off the request path."""

from __future__ import annotations

import math
import random
import time
from collections import Counter
from collections.abc import Sequence

from servetune.accuracy.rules import infer_rules
from servetune.data import digest
from servetune.errors import Refusal
from servetune.model.answers import answer
from servetune.model.decisions import Decisions
from servetune.model.generators import SUFFIX
from servetune.model.structure import has_words, opaque, output_names, structure_id, to_numpy
from servetune.policy import Drift, Traffic
from servetune.serving.signature_state import (
    PENDING_BYTES,
    PENDING_CALLS,
    WITNESSED_CALLS,
    Capture,
    SignatureState,
)
from servetune.settings import Settings
from servetune.store.manifests import Current, Outputs
from servetune.store.records import Ledger
from servetune.store.samples import Sample, encode_sample, origin_of
from servetune.store.store import ModelStore
from servetune.traffic import reservoir
from servetune.traffic.counts import MAX_SHAPES, ShapeCounts, class_shares
from servetune.traffic.drift import Window, drift
from servetune.traffic.layout import Shapes, shape_class
from servetune.traffic.reservoir import Entry
from servetune.traffic.rows import find_mask, is_batched, row_hashes

_REPETITIVE_ROOM = 8  # calls copied in a step while nearly all are repeats
_WORD_CALLS = 20  # before a signature with words in it is stored: a word may be a user's text
_FRESH_ROWS = 1500  # recorded without thinning after a drift: enough for a decisive gate
_STEP_SHARE = 0.25  # of decoding steps: those of one sequence are too alike to count as many rows
_PROBE_BYTES = 32 * 2**20
_RETURNS_TENSORS = "Name a part of it that returns tensors in servetune.modules."
_UPKEEP_RATE = 2 * 2**20  # bytes a second, which take a few percent of a core to store
_UPKEEP_ADVANCE = 4.0  # seconds
_SLACK = 0.02  # of the caps, by which the sample may pass them before it is sorted again


class Recorders:
    """A worker's recorders, one for each signature."""

    def __init__(self, model: ModelStore, settings: Settings, worker: str, fingerprint: str):
        self._common = model, settings, worker, fingerprint
        self._known: dict[SignatureState, Recorder] = {}
        self._latest_ban = 0.0

    @property
    def all(self) -> list[Recorder]:
        """The busiest first."""
        return sorted(self._known.values(), key=lambda recorder: -recorder.state.calls)

    def take(self, states: Sequence[SignatureState]) -> None:
        for state in states:
            if state not in self._known:
                self._known[state] = Recorder(state, *self._common)
            self._known[state].take()

    def step(self, current: Current, ledger: Ledger, purged: bool) -> None:
        bans = [b for b in current.bans if b.kind == "withdrawn" and b.time > self._latest_ban]
        for state, recorder in self._known.items():
            attempt = ledger.attempts.get(state.id)
            if purged:
                recorder.forget()
            withdrawn = max((ban.time for ban in bans if ban.concerns(state.id)), default=0.0)
            if attempt and withdrawn > attempt.time:
                recorder.want_fresh(withdrawn)
            recorder.look_for_drift(attempt.traffic if attempt else None)
            recorder.step()
        self._latest_ban = max([self._latest_ban, *(ban.time for ban in bans)])

    def output_names(self, modules: set[str]) -> tuple[str, ...] | None:
        """Of all these modules, if each has been called."""
        known = [recorder for recorder in self._known.values() if recorder.output_names]
        if {recorder.state.signature.module for recorder in known} != modules:
            return None
        return tuple(name for recorder in known for name in recorder.output_names)


class Recorder:
    def __init__(
        self, state: SignatureState, model: ModelStore, settings: Settings, worker: str, origin: str
    ) -> None:
        """`origin` is the fingerprint of the modules that answer."""
        self.state, self._store, self._settings = state, model.traffic(state.id), settings
        self._worker, self._fingerprint, self._pace = worker, origin, model.store.pace
        self._taken: list[Capture] = []
        self._random = random.Random()
        self._entries: list[Entry] = []
        self._threshold = -math.inf
        self._classes: Counter[str] = Counter()
        self.rows = 0
        """Distinct ones, as far as this worker can tell."""
        self._room = 0.0
        """The share of the caps that may be added before the next selection."""
        self._seen_rows: dict[int, float] = {}
        """When each was stored."""
        self._calls_at_new_row = self._calls_at_repeat = self._calls_at_purge = 0
        self.output_names: tuple[str, ...] = ()
        self._batched, self._repetitive = True, False
        self._keeps_up = True
        """Whether the last step stored new rows, so that calls are welcome during the next."""
        self._listed = self._counted = self._paid_until = -math.inf
        self._listed_calls = self._counted_calls = -1
        self._fresh_since: float | None = None
        self._has_words = has_words(state.arguments, state.forward)
        self.problem: Refusal | None = None
        self._exceeded: str | None = None
        self.drift: Drift | None = None
        self._last_window: Counter[Shapes] = Counter()
        self._open_window()

    def traffic(self) -> Traffic:
        repeats = self._calls_at_repeat - self._calls_at_new_row
        return Traffic(self.state.id, self._entries, self.drift, max(0, repeats))

    @property
    def obstacle(self) -> Refusal | None:
        """Why no build will come of this traffic."""
        if self._exceeded and not self._entries:
            what = f"each call is larger than servetune.{self._exceeded}; raise it"
            return Refusal("setting", what, "It must hold several whole calls.", self._exceeded)
        return self.problem

    @property
    def _withheld(self) -> bool:
        return self._has_words and self.state.calls - self._calls_at_purge < _WORD_CALLS

    def take(self) -> None:
        """Take the pending calls. This needs no store, so it goes on while there is none."""
        state = self.state
        if self._withheld:
            return
        self._taken = [state.pending.popleft() for _ in range(len(state.pending))]
        for captured in self._taken:
            self._keep_probe(captured)
        if state.probes and not self.output_names and not self.problem:
            self._learn_outputs()
        room = _REPETITIVE_ROOM if state.witnessed is None else WITNESSED_CALLS
        room, self._keeps_up = PENDING_CALLS if self._keeps_up else room, False
        state.room = 0 if self.problem else room
        state.room_bytes = 0 if self._is_overspent() else PENDING_BYTES
        if len(state.counts) > MAX_SHAPES:
            for shapes, _ in Counter(dict(state.counts)).most_common()[MAX_SHAPES // 2 :]:
                del state.counts[shapes]
                self._window_counts.pop(shapes, None)

    def _is_overspent(self) -> bool:
        """Keeping a full sample recent must not take back the time that an engine saves."""
        now = time.monotonic()
        if not self.state.live or self._threshold == -math.inf or self._fresh_since is not None:
            self._paid_until = now
            return False
        taken = sum(captured.size for captured in self._taken)
        self._paid_until = max(self._paid_until, now) + taken / _UPKEEP_RATE
        return self._paid_until > now + _UPKEEP_ADVANCE

    def step(self) -> None:
        """Store what was taken, and tell the request thread what to record next."""
        state, now, pace = self.state, time.monotonic(), self._pace
        captures, self._taken = self._taken, []
        if self._withheld or self.problem:
            return
        if self._settings.mode == "frozen":  # calls are copied only to check an engine against
            state.least_draw = 0.0 if state.witnessed is not None else 1.0
            return
        every = max(pace.listing, pace.per_sample * len(self._entries))
        if now - self._listed > every * (10 if state.calls == self._listed_calls else 1):
            self._list()
        captures = list(filter(self._would_stay, captures))
        stored = sum(map(self._write, captures))
        if self._room < 0:
            self._select(self._entries)
        if stored or len(captures) >= _REPETITIVE_ROOM:
            self._repetitive = stored * 10 < len(captures)
        if not self._repetitive:
            state.room, self._keeps_up = PENDING_CALLS, True
        gap = reservoir.priority(time.time(), 1 / math.e) - self._threshold
        wants_all = self._wants_all() or state.witnessed is not None
        state.least_draw = 0.0 if wants_all else math.exp(-math.exp(min(gap, 50)))
        if state.signature.module.endswith(SUFFIX) and state.witnessed is None:
            state.least_draw = max(state.least_draw, 1 - _STEP_SHARE)
        if now - self._counted > pace.counts:
            self.write_counts()

    def _keep_probe(self, captured: Capture) -> None:
        if captured.result is None:
            return
        if (kind := opaque(captured.result)) or not captured.outputs:
            found = f"a {kind}, which an engine cannot make" if kind else "no tensor"
            path = self.state.signature.module
            self.problem = Refusal("module", f"the module returns {found}", _RETURNS_TENSORS, path)
        else:
            captured.wait()
            self._batched &= is_batched(t.shape for t in (*captured.inputs, *captured.outputs))
            if captured.size * (len(self.state.probes) + 1) > _PROBE_BYTES and self.state.probes:
                self.state.probes.popleft()
            self.state.probes.append(captured)
            if (witnessed := self.state.witnessed) is not None:
                witnessed.append(captured)

    def _learn_outputs(self) -> None:
        """Enough to tell outcomes apart, until an engine brings the builder's own rules."""
        state = self.state
        result = state.probes[-1].result or ()
        names = self.output_names = output_names(result)
        probes = [probe for probe in state.probes if probe.result == result]
        arrays = [to_numpy(tensor) for tensor in probes[-1].inputs]
        mask = find_mask(state.signature.names, arrays) if self._batched else None
        if state.decisions is None and all(t.numel() for probe in probes for t in probe.outputs):
            kinds = {k: kind for k, kind in self._settings.gate.outputs.items() if k in names}
            answers = [answer(p.inputs, p.outputs, self._batched, mask) for p in probes]
            rules = infer_rules(names, answers, kinds)
            outputs = Outputs(
                structure="", dtypes=(), rules=rules, batched=self._batched, mask=mask
            )
            state.decisions = Decisions(outputs)

    def _list(self) -> None:
        """Merge with what the other workers have stored."""
        self._listed, self._listed_calls = time.monotonic(), self.state.calls
        entries = self._store.entries()
        if entries:
            self._store.put_signature(self.state.signature)
        if len(entries) < len(self._entries) / 2:
            self._seen_rows.clear()  # purged or lost: the same rows are welcome again
        self._select(entries)

    def _select(self, entries: list[Entry]) -> None:
        settings, before = self._settings, len(self._entries)
        self._entries, threshold = reservoir.select(
            entries,
            max_rows=settings.max_samples,
            max_bytes=settings.max_sample_bytes,
            oldest=time.time() - settings.max_sample_age,
        )
        # A full sample that has lost nothing turns none away, and yet has no room.
        if threshold > -math.inf or len(self._entries) < before:
            self._threshold = threshold
        if len(self._entries) < len(entries):
            self._store.delete(set(entries) - set(self._entries))
        kept = self._entries
        self._classes = Counter(entry.shape_class for entry in kept)
        self.rows = sum(entry.new_rows for entry in kept)
        used = self._share(sum(e.rows for e in kept), sum(e.size for e in kept))
        self._room = 1 + _SLACK - used

    def _share(self, rows: int, size: int) -> float:
        return max(rows / self._settings.max_samples, size / self._settings.max_sample_bytes)

    def _would_stay(self, captured: Capture) -> bool:
        """A call of a new shape is copied whatever its draw, and some traffic has no other."""
        kind = shape_class(tuple(tensor.shape for tensor in captured.inputs))
        rank = self._chance(captured) + math.log(captured.weight)
        return rank >= self._threshold or self._classes[kind] < reservoir.PER_CLASS

    def _write(self, captured: Capture) -> bool:
        if captured.size > self._settings.max_sample_bytes:
            self._exceeded = "max_sample_bytes"
            return False
        captured.wait()
        inputs = [tensor.cpu() for tensor in captured.inputs]
        arrays = [to_numpy(tensor) for tensor in inputs]
        shapes = tuple(array.shape for array in arrays)
        batched = self._batched and is_batched(shapes)
        hashes = row_hashes(arrays, find_mask(self.state.signature.names, arrays), batched)
        if len(hashes) > self._settings.max_samples:
            self._exceeded = "max_samples"
            return False
        expired = time.time() - self._settings.max_sample_age
        new = {row for row in hashes if self._seen_rows.get(row, expired) <= expired}
        kind = shape_class(shapes)
        if new:
            self._calls_at_new_row = self.state.calls
        else:
            self._calls_at_repeat = self.state.calls
        if not hashes or (not new and kind in self._classes):
            return False

        outputs, result = [tensor.cpu() for tensor in captured.outputs], captured.result
        origin = origin_of(self._fingerprint, structure_id(result)) if outputs and result else ""
        data = encode_sample(Sample(inputs, outputs, origin))
        name = digest(hashes, shapes, length=16)
        boost = round(math.log(captured.weight), 2)
        rank, stamp = round(self._chance(captured) + boost, 3), round(captured.time, 3)
        entry = Entry(name, kind, len(hashes), len(new), len(data), stamp, rank, boost)
        if not self._entries:  # never without a sample: its constants are a request's too
            self._store.put_signature(self.state.signature)
        self._store.put_sample(entry, data)
        self._entries.append(entry)
        self._classes[kind] += 1
        self.rows += len(new)
        self._room -= self._share(entry.rows, entry.size)
        most = self._settings.max_samples
        if len(self._seen_rows) > 2 * most:
            self._seen_rows = dict(list(self._seen_rows.items())[-most:])
        self._seen_rows.update(dict.fromkeys(new, stamp))
        return True

    def _chance(self, captured: Capture) -> float:
        forced = math.isinf(captured.draw)
        rank = reservoir.priority(captured.time, self._random.random() if forced else captured.draw)
        if forced or self._fresh_since is not None:
            return max(rank, self._threshold + self._random.expovariate(1.0))
        return rank

    def want_fresh(self, since: float) -> None:
        """Record every call until there are enough rows from after `since`."""
        self._fresh_since = since
        self._seen_rows.clear()
        self._calls_at_new_row = self.state.calls

    def _wants_all(self) -> bool:
        if self._fresh_since is not None:
            settings = self._settings
            fresh = [entry for entry in self._entries if entry.time >= self._fresh_since]
            wanted = max(settings.min_samples, min(_FRESH_ROWS, settings.max_samples // 2))
            full = sum(entry.size for entry in fresh) > 0.85 * settings.max_sample_bytes
            if full or sum(entry.rows for entry in fresh) >= wanted:
                self._fresh_since = None
        return self._fresh_since is not None

    def forget(self) -> None:
        """After a purge: drop every copy that is still in memory."""
        state = self.state
        for held in (state.pending, state.probes, state.shadows, self._taken, self._seen_rows):
            held.clear()
        if witnessed := state.witnessed:
            witnessed.clear()
        self._store.delete(self._entries)
        self._select([])
        self._calls_at_purge = self._calls_at_new_row = state.calls

    def write_counts(self) -> None:
        state = self.state
        self._counted = time.monotonic()
        if state.calls == self._counted_calls:
            return
        calls, counts = state.calls, Counter(dict(state.counts))
        recent = self._last_window + (counts - self._window_counts)
        total, latest = (tuple(c.most_common(MAX_SHAPES)) for c in (counts, recent))
        self._store.put_counts(
            self._worker, ShapeCounts(total=total, recent=latest, updated=time.time())
        )
        self._counted_calls = calls

    def look_for_drift(self, built_for: Window | None) -> None:
        """Compare each full window of calls with the traffic that the last build saw."""
        state = self.state
        calls = state.calls - self._window_calls
        if built_for and built_for.start > self._window_start:
            self.drift = None
            self._open_window()
        elif calls >= self._settings.drift_window:
            self._last_window = Counter(dict(state.counts)) - self._window_counts
            misses = Counter(dict(state.fallbacks)) - self._window_fallbacks
            window = Window(
                calls=calls,
                mix=class_shares(self._last_window),
                misses={reason: count / calls for reason, count in misses.items()},
            )
            cause = drift(built_for, window) if built_for else None
            if cause is None:
                self.drift = None
            elif self.drift is None:
                self.drift = Drift(cause, self._window_start)
                self.want_fresh(self._window_start)
            self._open_window()

    def _open_window(self) -> None:
        self._window_start, self._window_calls = time.time(), self.state.calls
        self._window_counts = Counter(dict(self.state.counts))
        self._window_fallbacks = Counter(dict(self.state.fallbacks))
