"""Noticing that a module is no longer the one that an engine was built from."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, cast

from torch import Tensor, nn
from torch.nn.modules import module as registry
from torch.utils.hooks import RemovableHandle

from servetune.data import digest
from servetune.hosting import Read
from servetune.model import notices
from servetune.model.attributes import CONFIGS, MEMBERS, Attributes, copied, same
from servetune.model.contents import Contents
from servetune.model.discovery import unwrapped
from servetune.model.identity import plain_attributes

CHANGED = "the module's weights or state changed after initialize"
HOOKED = "the module has hooks, which an engine would not run"
TRAINING = "the module is in training mode; call eval() in initialize"
STEERED = "the module's attribute {} differs from its value after initialize"
REBOUND = "the module's code reads {}, which differs from its value after initialize"
REMEDIES = {
    CHANGED: "Load every weight in initialize, and change none afterwards.",
    HOOKED: "Remove them, or name a part that has none in servetune.modules.",
    TRAINING: "Engines answer only in eval mode.",
}

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Watch:
    """Compares a module with how it was when the watch began. Making one reads every weight.

    It is told of writes (see `notices`), so `check` only adds up version counters and compares
    a few lists. A write that nothing tells of is found by `inspect`. A change that is undone is
    forgiven. Any thread may call any method.
    """

    def __init__(self, module: nn.Module, reads: Sequence[Read] = (), modeless: bool = False):
        self._reads = reads
        self._outer, inner = module, unwrapped(module)
        self.attributes = plain_attributes(inner)
        self.lapses = 0
        """Grows whenever the weights are not known to be as they were."""
        self._layers = list(inner.modules())
        self._forwards = {name for layer in self._layers for name in _names_of_forward(layer)}
        self._owners = {id(owner.owner): owner for owner in _owners_in(module, modeless)}
        owners = self._owners.values()
        tensors: dict[Hashable, Tensor] = {id(t): t for owner in owners for t in owner.held}
        tensors |= {(owner, name): t for owner in owners for name, t in owner.tensors.items()}
        self._contents = Contents(tensors)

        polled = [
            (owner, name)
            for owner in owners
            for name in (owner.containers if notices.listen(owner.owner, self) else owner.expected)
        ]
        self._polled = {owner for owner, _ in polled}
        self._dicts = [vars(owner.owner) for owner, _ in polled]
        self._names = [name for _, name in polled]

        self._lock = threading.RLock()
        self._written = set(owners)
        self._reasons: dict[Attributes, str] = {}
        self._news = self._writes = 0
        self._look: tuple[str | None, int, list[object]] = None, -1, []
        self._hooks_as_of = self._inspected_at = self._unmoved_at = -1
        self._ended = False

    def check(self) -> str | None:
        """Why no engine may answer for the module right now."""
        reason = self._difference()
        if reason is CHANGED or reason is TRAINING:
            return reason
        for space, name, value in self._reads:
            if (found := space.get(name)) is not value and not same(found, value):
                return REBOUND.format(name)
        if (latest := RemovableHandle.next_id) != self._hooks_as_of:
            if self._hooked():
                return HOOKED
            self._hooks_as_of = latest
        return reason

    @property
    def epoch(self) -> int:
        """Differs from an earlier reading if the module may have changed, even if changed back."""
        self._difference()
        self._contents.intact()  # which that skips once the module has changed for good
        return self._writes + self._contents.writes

    @property
    def lasting(self) -> str | None:
        """Why no engine may answer, if that is more than a switch set for a few calls."""
        reason = self.check()
        return reason if reason is CHANGED or self.epoch == self._unmoved_at else None

    def forked(self) -> None:
        """The threads that may hold its locks are gone."""
        self._lock = threading.RLock()
        self._contents.forked()

    def end(self) -> None:
        """Count the module as changed from now on."""
        self._ended = True
        self._writes += 1

    def inspect(self, *, whole: bool = False) -> str | None:
        """Like `check`, after a look at every attribute and at a slice of every tensor.

        The slices add up to the whole tensors in turn. With `whole`, all are read now.
        """
        for owner in self._owners.values():
            owner.inspect()
            with self._lock:  # for one at a time, since a request may be waiting
                if self._judge(owner) != self._reasons.get(owner):
                    self._told(owner)
        self._contents.inspect(whole)
        if (epoch := self.epoch) == self._inspected_at:
            self._unmoved_at = epoch
        self._inspected_at = epoch
        return self.check()

    def _difference(self) -> str | None:
        reason, news, values = self._look
        try:
            stale = news != self._news or values != [*map(dict.get, self._dicts, self._names)]
        except (RuntimeError, ValueError):  # a polled value has become an array
            stale = True
        if stale:
            reason = self._renew()
        if reason is CHANGED or self._ended or not self._contents.intact():
            self.lapses += 1
            return CHANGED
        return reason

    def _renew(self) -> str | None:
        """Whatever can date the verdict is read before what it vouches for."""
        with self._lock:
            (before, _, earlier), news = self._look, self._news
            values = [*map(copied, map(dict.get, self._dicts, self._names))]
            if moved := not same(values, earlier):
                self._written |= self._polled
            while self._written:
                owner = self._written.pop()
                self._reasons[owner] = CHANGED  # which stays if the user's code raises
                if found := self._judge(owner):
                    self._reasons[owner] = found
                else:
                    del self._reasons[owner]
            reasons = [*self._reasons.values()]
            reason = next((r for r in (CHANGED, TRAINING, *reasons[:1]) if r in reasons), None)
            self._writes += moved or reason != before
            self._look = reason, news, values
            return reason

    def _judge(self, owner: Attributes) -> str | None:
        for name, first in list(owner.tensors.items()):
            found = owner.read(name)
            if found is not first and (not isinstance(found, Tensor) or found.requires_grad):
                return CHANGED
            self._contents.follow((owner, name), cast(Tensor, found))
        steered = owner.steered()
        if owner.is_rearranged() or isinstance(owner.expected.get(steered or ""), nn.Parameter):
            return CHANGED
        if (owner.modal or steered == "training") and owner.read("training") is True:
            return TRAINING
        return steered and STEERED.format(f"{owner.path}.{steered}".lstrip("."))

    def writing(self, target: Any, name: str, value: object) -> Callable[[], None] | None:
        """See `notices.Listener`."""
        owner = self._owners[id(target)]
        if name in owner.ignored:
            return self.rearranging(target) if name in MEMBERS else None
        before = owner.read(name)
        if same(before, value):
            return None
        own = self.is_running()
        steady = not (self._look[0] or self._contents.lapsed)
        if own and steady and name not in owner.state and not _is_like(before, value):
            owner.release(name)  # such as a cache; the builder refuses a module that keeps state
            self._contents.forget((owner, name))
            return None
        owner.expect(name, before)
        self._writes += not own  # a replay may see the value before the writer goes on
        return lambda: self._told(owner, own)

    def rearranging(self, target: Any) -> Callable[[], None]:
        """See `notices.Listener`."""
        owner, fields = self._owners[id(target)], vars(target)
        # The outer module's hooks run around an engine too.
        names = (*MEMBERS, *(() if target is self._outer else _HOOKS))

        def members() -> object:
            return [[*fields[name].items()] for name in names if name in fields]

        before = members()
        return lambda: None if same(members(), before) else self._told(owner, self.is_running())

    def _told(self, owner: Attributes, own: bool = False) -> None:
        self._written.add(owner)
        self._writes += not own
        self._news += 1

    def is_running(self) -> bool:
        """Whether this thread is inside the `forward` of one of the layers."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            named = frame.f_code.co_name in self._forwards
            if named and id(frame.f_locals.get("self")) in self._owners:
                return True
            frame = frame.f_back
        return False

    def _hooked(self) -> bool:
        """The outer module's own hooks run around `forward`, and so around an engine too."""
        hooks = [
            *registry._global_forward_hooks.values(),
            *registry._global_forward_pre_hooks.values(),
        ]
        for part in self._layers:
            if part is not self._outer:
                hooks += [hook for name in _HOOKS for hook in vars(part).get(name, {}).values()]
        # weight_norm and transformers' capture of hidden states only compute the outputs.
        harmless = ("torch.nn.utils", "transformers.")
        return any(not str(getattr(hook, "__module__", "")).startswith(harmless) for hook in hooks)


def makeup_digest(modules: Mapping[str, nn.Module]) -> str:
    """Of their layers and switches, where a request and not the code has settled those.

    The paths of files are left out, since they differ from one start to the next.
    """
    return digest(
        [
            (path, owner.path, type(owner.owner).__qualname__, sorted(_switches(owner)))
            for path, module in sorted(modules.items())
            for owner in _owners_in(module, modeless=False)
        ]
    )


def _switches(owner: Attributes) -> Iterator[tuple[str, str]]:
    for name, value in owner.expected.items():
        if not isinstance(value, Tensor):
            text = repr(sorted(map(repr, value)) if type(value) is set else value)
            yield name, "" if "/" in text else text


def _is_like(before: object, value: object) -> bool:
    """A tensor that is replaced by one of its own shape is state, where a cache would grow."""
    return isinstance(before, Tensor) and isinstance(value, Tensor) and before.shape == value.shape


def _owners_in(module: nn.Module, modeless: bool) -> Iterator[Attributes]:
    """Every layer, and every config."""
    configs: dict[int, tuple[str, object]] = {}
    for path, layer in unwrapped(module).named_modules():
        # What is put in place of the outer `forward` runs around an engine too.
        yield Attributes(path, layer, ("forward",) * (layer is module) + ("training",) * modeless)
        for name in CONFIGS:
            config = vars(layer).get(name)
            if isinstance(getattr(config, "__dict__", None), dict):
                configs.setdefault(id(config), (f"{path}.{name}", config))
    yield from (Attributes(path, config) for path, config in configs.values())


def _names_of_forward(layer: nn.Module) -> Iterator[str]:
    """Those of the function and of its decorators."""
    with contextlib.suppress(AttributeError):
        function: Any = type(layer).forward
        while True:
            yield function.__code__.co_name
            function = function.__wrapped__
