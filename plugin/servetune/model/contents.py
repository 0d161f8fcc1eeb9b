"""Whether tensors still hold what they held: version counters suspect, and checksums decide."""

from __future__ import annotations

import math
import threading
import time
import zlib
from collections.abc import Hashable, Iterable, Mapping
from operator import attrgetter

import torch
from torch import Tensor

from servetune.model import notices
from servetune.model.notices import Aliases, is_dense

AT_ONCE = 4 * 2**20
"""Bytes that a call may read to prove a write harmless."""
SLICE = 64 * 2**20
"""Bytes that the background reads in one turn."""

_LEAST_PART = 2**16
_SETTLED = 1.0  # seconds after which a write on any CUDA stream has been carried out
_version = attrgetter("_version")


class _Findings:
    """What is known of a tensor since its latest write. Any thread may add to it."""

    def __init__(self, stamp: object, unproven: Iterable[int]) -> None:
        self.stamp, self.unproven, self.differs = stamp, set(unproven), False
        self.since = time.monotonic()

    @property
    def intact(self) -> bool:
        return not (self.differs or self.unproven)


class _Content:
    """One tensor, with a checksum for each of up to `parts` parts. Making one reads it all."""

    def __init__(self, tensor: Tensor, parts: int) -> None:
        self.tensor, self._aliases = tensor, Aliases.of(tensor)
        self._swaps = 0
        self.findings = _Findings(self._stamp(), ())
        self._form = _form(tensor)
        self._bytes = _size(tensor)
        self._parts = max(1, min(parts, self._bytes // _LEAST_PART))
        self._sums = [self._sum(tensor, part) for part in range(self._parts)]

    @property
    def unproven_bytes(self) -> int:
        return self._bytes * len(self.findings.unproven) // self._parts

    def follow(self, tensor: Tensor) -> None:
        """Another tensor has taken this one's place."""
        self.tensor = tensor
        self._swaps += 1

    def versioned(self) -> list[Tensor]:
        own = [] if self.tensor.is_inference() else [self.tensor]
        return own + (self._aliases.versioned() if self._aliases else [])

    def retire(self) -> None:
        if self._aliases and is_dense(self.tensor):
            self._aliases.retire(self.tensor)

    def was_written(self) -> bool:
        """Since this was last asked; then nothing is proven any more. One thread at a time."""
        if self._stamp() == self.findings.stamp:
            return False
        self._aliases = Aliases.of(self.tensor)
        self.findings = _Findings(self._stamp(), range(self._parts))
        return True

    def _stamp(self) -> object:
        own = None if self.tensor.is_inference() else self.tensor._version
        return self._swaps, own, self._aliases and self._aliases.stamp()

    def prove(self, budget: float) -> float:
        """Read unproven parts, for about `budget` bytes. Returns what is left of it."""
        findings = self.findings
        early = time.monotonic() - findings.since < _SETTLED and not self.tensor.is_cpu
        for part in () if early and budget < math.inf else list(findings.unproven):
            if budget <= 0 or findings.differs:
                break
            self._compare(findings, part)
            budget -= self._bytes // self._parts
        return budget

    def sweep(self, turn: int) -> None:
        """Read one part, for writes that move no counter."""
        findings = self.findings
        if self._sums[0] is not None and findings.intact:
            self._compare(findings, turn % self._parts)

    def _compare(self, findings: _Findings, part: int) -> None:
        """A write that is under way moves the stamp when it ends, which voids these findings."""
        tensor, expected = self.tensor.detach(), self._sums[part]
        if expected is None or _form(tensor) != self._form or self._sum(tensor, part) != expected:
            findings.differs = True
        findings.unproven.discard(part)

    def _sum(self, tensor: Tensor, part: int) -> int | None:
        if not is_dense(tensor):
            return None
        piece = tensor.detach()
        if self._parts > 1:
            shape = piece.shape
            long = (axis for axis, length in enumerate(shape) if length >= 8 * self._parts)
            piece = piece.tensor_split(self._parts, next(long, shape.index(max(shape))))[part]
        flat = piece.resolve_conj().resolve_neg().contiguous().cpu()
        return zlib.crc32(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data)


def _form(tensor: Tensor) -> object:
    return is_dense(tensor) and (tensor.dtype, tensor.shape, tensor.device)


def _size(tensor: Tensor) -> int:
    return tensor.nbytes if is_dense(tensor) else 0


class Contents:
    """Some tensors, by keys of the caller's choice. Making one reads them all."""

    def __init__(self, tensors: Mapping[Hashable, Tensor]) -> None:
        self._parts = 1 + sum(map(_size, tensors.values())) // SLICE
        self._contents = {key: _Content(tensor, self._parts) for key, tensor in tensors.items()}
        self._lock = threading.Lock()
        self._news = self._turn = 0
        self._look: tuple[bool, int, list[Tensor], int] = True, -1, [], 0
        self.writes = 0
        """Grows when `intact` learns of a write, even of the same values."""

    def intact(self) -> bool:
        """Whether all are known to be as they were. It reads nothing from a GPU."""
        intact, news, versioned, versions = self._look
        if news == self._news + notices.alias_news and versions == sum(map(_version, versioned)):
            return intact
        return self._renew()

    @property
    def lapsed(self) -> bool:
        """Whether `intact` was last found false."""
        return not self._look[0]

    def follow(self, key: Hashable, tensor: Tensor) -> None:
        """`tensor` is now in that place, and will do if it is equal."""
        content = self._contents.get(key)
        if content and content.tensor is not tensor:
            content.follow(tensor)
            self._news += 1

    def forked(self) -> None:
        self._lock = threading.Lock()

    def forget(self, key: Hashable) -> None:
        if self._contents.pop(key, None):
            self._news += 1

    def inspect(self, whole: bool) -> None:
        """Read the next slice of every tensor, and a slice's worth of those that were written."""
        contents = list(self._contents.values())
        for content in contents:
            content.retire()
        self._renew()
        budget = math.inf if whole else SLICE
        for content in contents:
            for turn in range(self._parts) if whole else (self._turn,):
                content.sweep(turn)
            budget = content.prove(budget)
        self._turn += 1
        self._renew()

    def _renew(self) -> bool:
        """Whatever can date the verdict is read before what it vouches for."""
        with self._lock:
            news, contents = self._news + notices.alias_news, list(self._contents.values())
            self.writes += sum(content.was_written() for content in contents)
            versioned = [tensor for content in contents for tensor in content.versioned()]
            versions = sum(map(_version, versioned))
            if meanwhile := sum(content.was_written() for content in contents):
                news = -1
            intact = _prove_if_cheap([one for one in contents if not one.findings.intact])
            self.writes += meanwhile + (self._look[0] and not intact)
            self._look = intact, news, versioned, versions
            return intact


def _prove_if_cheap(suspects: list[_Content]) -> bool:
    if any(content.findings.differs or not content.tensor.is_cpu for content in suspects):
        return False
    if sum(content.unproven_bytes for content in suspects) > AT_ONCE:
        return False
    for content in suspects:
        content.prove(math.inf)
        if not content.findings.intact:
            return False
    return True
