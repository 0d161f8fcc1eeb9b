"""`servetune.tune`: the whole loop around one module, in any program."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import nn

from servetune.control.status import model_status
from servetune.errors import ServeTuneError, did_you_mean
from servetune.hosting import Host
from servetune.hosts.inprocess import metrics, process
from servetune.hosts.inprocess.copying import ROOT, Copy
from servetune.hosts.inprocess.own_code import OwnCode
from servetune.model.attributes import has_modes, is_modal
from servetune.model.discovery import end_training, unwrapped, weights
from servetune.serving.interceptor import Interceptor
from servetune.serving.reporter import Reporter
from servetune.serving.tuner import Tuner
from servetune.settings import GateSettings, Settings, parse_settings
from servetune.store.status import describe_workers

_LONGEST_NAME = 80  # bytes, each of which may take three in a folder's name
_NOT_HERE = {
    "handler": "Leave it out: tune() is given the module itself.",
    "builder": "Leave it out: tune() builds on this machine, where the module is.",
}

_T = TypeVar("_T")
_lock = threading.RLock()


class Tuning:
    """What `tune` returns. Tuning goes on whether or not this is kept."""

    def __init__(self, name: str, tuner: Tuner | None) -> None:
        self.name, self._tuner = name, tuner
        self._last: dict[str, Any] = {"model": name, "state": "stopped", "engine": None}

    def status(self) -> dict[str, Any]:
        """The document of `servetune status NAME --json`. It reads the store."""
        if tuner := self._tuner:
            tuner.wake()
            return _status(tuner)
        return self._last

    def close(self) -> None:
        """Give the module its own `forward` back, end the builder, and free the engines."""
        with _lock:
            tuner, self._tuner = self._tuner, None
            if tuner:
                for interceptor in tuner.roots:
                    interceptor.remove()
                tuner.stop(6 * process.PATIENCE)
                process.tuners.remove(tuner)
                self._last = _status(tuner)

    def __enter__(self) -> Tuning:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def tune(
    module: nn.Module,
    name: str | None = None,
    load: Callable[[], nn.Module] | None = None,
    **settings: Any,
) -> Tuning:
    """Make `module` faster from its own calls, in place. Call this once it is ready to serve.

    `name` is the model's in the store and in commands; processes that share it tune together.
    `load` makes the module again in the builder, for one that cannot be pickled.
    `settings` are those of docs/settings.md.

    Raises ServeTuneError for a bad argument. After that, tuning never raises into a call.
    """
    name = _checked_name(name)
    _check_load(load)
    with _lock:
        _check_module(module)
        parsed = _parsed(settings, module)
        if os.environ.get("SERVETUNE_BUILDER"):  # `load` has imported the program
            return Tuning(name, None)
        tuner = _intercept(module, name, load, parsed)
        if tuner.refusal:
            raise ServeTuneError(f"{name} cannot be tuned: {tuner.board.off}")
        tuner.on_beat, tuner.on_wake = Reporter(tuner, metrics.send).report, process.on_wake
        process.tuners.append(tuner)
    tuner.start_on_first_call()
    return Tuning(name, tuner)


def _intercept(
    module: nn.Module, name: str, load: Callable[[], nn.Module] | None, settings: Settings
) -> Tuner:
    """A module that is in training mode, where that matters, is taken to get its `eval()` later."""
    code = _aside(OwnCode, module)
    modeless = "training" not in code.names and all(map(_may_get_eval, module.modules()))
    training = [] if modeless else end_training([{ROOT: module}])
    try:
        copy = Copy(module, load, code.reads, settings.gate)
        host = Host(name, "1.0", None, [{ROOT: module}], lambda: settings, copy.loader)
        host = host._replace(code=code.digest, reads=code.reads, modeless=modeless)
        return _aside(Tuner, host._replace(handover=copy.send, has_requests=False))
    finally:
        for layer in training:
            layer.training = True


def _may_get_eval(layer: nn.Module) -> bool:
    """Whether it is in training mode, and no different for that."""
    if isinstance(layer, torch.jit.ScriptModule):
        return False
    return layer.training and not (is_modal(layer) or has_modes(type(layer)))


def _aside(work: Callable[[Any], _T], argument: object) -> _T:
    """Reading weights starts OpenMP's threads, which the caller would miss after a fork."""
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(work(argument))
        except Exception as error:  # noqa: BLE001 - it is raised in the caller's thread
            result.set_exception(error)

    (thread := threading.Thread(target=run)).start()  # an executor refuses once main has ended
    thread.join()
    return result.result()


def _status(tuner: Tuner) -> dict[str, Any]:
    """Where the store cannot be read, what this process knows."""
    with contextlib.suppress(OSError, ServeTuneError):
        return model_status(tuner.host.name, tuner.model.store.home)
    own = describe_workers(tuner.host.name, [tuner.heartbeat], None)
    return own | {"versions": [tuner.host.version]}


def _checked_name(name: object) -> str:
    usable = isinstance(name, str) and name.isprintable() and name == name.strip()
    if not (usable and isinstance(name, str) and 0 < len(name.encode()) <= _LONGEST_NAME):
        raise ServeTuneError(
            f"name is {name!r:.100} but should be a text of 1 to {_LONGEST_NAME} bytes, with no "
            "space at either end. Pass the name that commands are to use: name='ranker'."
        )
    if "/" in name:
        raise ServeTuneError(
            f"name is {name!r}, but commands would read a version after its '/'. "
            f"Use {name.replace('/', '-')!r}."
        )
    return name


def _check_load(load: Any) -> None:
    try:
        with contextlib.suppress(ValueError):  # it has no signature to read
            inspect.signature(load or (lambda: None)).bind()
    except TypeError:
        pass
    else:
        if load is None or (callable(load) and not isinstance(load, nn.Module)):
            return
    raise ServeTuneError(
        f"load is a {type(load).__name__} but should be a function with no arguments that returns "
        "the module. Write load=lambda: ..., or leave it out."
    )


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        held = [k for k, v in getattr(module, "__dict__", {}).items() if isinstance(v, nn.Module)]
        hint = f"Pass its .{held[0]}." if held else "Pass the loaded model."
        raise ServeTuneError(
            f"tune() got a {type(module).__name__} but takes a torch.nn.Module. {hint}"
        )
    if not weights(module) and hasattr(module, "training"):  # a frozen script has neither
        raise ServeTuneError(
            f"This {type(module).__name__} has no weights to tune. Call tune() once it is loaded."
        )
    layers = {id(layer) for layer in module.modules()}
    taken = (id(p) for t in process.tuners for i in t.interceptors for p in i.module.modules())
    forwards = (vars(layer).get("forward") for layer in module.modules())
    if not layers.isdisjoint(taken) or any(type(f) is Interceptor for f in forwards):
        raise ServeTuneError(
            "The module, or a part of it, is being tuned already. Call close() on what the "
            "earlier tune() returned, or tune a copy.deepcopy of it."
        )


def _parsed(given: Mapping[str, Any], module: nn.Module) -> Settings:
    given = dict(given)
    if isinstance(given.get("store"), os.PathLike):
        given["store"] = os.path.abspath(os.path.expanduser(given["store"]))
    if isinstance(given.get("gate"), GateSettings):
        given["gate"] = given["gate"].model_dump(exclude_unset=True)
    settings = parse_settings(given)
    for key, remedy in _NOT_HERE.items():
        if getattr(settings, key):
            raise ServeTuneError(f"{key} is a setting for archives. {remedy}")
    parts = [path for path, _ in unwrapped(module).named_modules() if path]
    for path in settings.modules or ():
        if path not in parts:
            hint = did_you_mean(path, parts) or "Leave the setting out."
            raise ServeTuneError(f"modules names {path} but the module has no such part. {hint}")
    paths = settings.modules and tuple(f"{ROOT}.{path}" for path in settings.modules)
    return settings.model_copy(update={"modules": paths})
