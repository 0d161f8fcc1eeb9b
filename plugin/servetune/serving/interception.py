"""What a worker does while the model loads: it reads the settings and intercepts the modules."""

from __future__ import annotations

import torch

from servetune import backends
from servetune.errors import Refusal, ServeTuneError, Untunable, one_line
from servetune.hosting import Host
from servetune.model.discovery import device_of, find_modules
from servetune.model.generators import ENCODER, SUFFIX, decoding_steps, encoders
from servetune.model.watch import Watch
from servetune.serving.faults import log
from servetune.serving.interceptor import Interceptor
from servetune.serving.signature_state import SignatureState
from servetune.serving.stepper import Stepper
from servetune.serving.switchboard import Switchboard
from servetune.settings import Settings
from servetune.store.store import Home, Store, usual_home


class Interception:
    """Making one never raises: a fault leaves the model untuned, with a `refusal`."""

    def __init__(self, host: Host, home: Home | None) -> None:
        self.host, self.board = host, Switchboard(host.serial)
        self.threads = torch.get_num_threads()
        self.interceptors: list[Interceptor] = []
        self.roots: list[Interceptor] = []
        """Those of the user's own modules. The others are of what their `generate` calls."""
        self.refusal: Refusal | None = None
        # Until the settings and SERVETUNE_HOME have been found valid.
        self.settings, self.model = Settings(), Store(home or usual_home()).model(host.name)
        self.default_store: Store | None = None
        try:
            self.default_store = Store(home, polled=True)
            self.model = self.default_store.model(host.name)
            self.settings = settings = host.settings()
            if settings.store:
                self.model = Store(settings.store, polled=True).model(host.name)
            if settings.threads:
                torch.set_num_threads(settings.threads)
                self.threads = settings.threads
            modules = find_modules(host.roots, settings.modules)
            whole = find_modules(host.roots, None) if settings.modules else modules
            self.inner = tuple(path for path, one in modules.items() if one not in whole.values())
            self.device = device = device_of(modules.values())
            backends.named(device.type, settings.backends)
            self.board.close_calls, self.board.on_gpu = settings.close_calls, device.type == "cuda"
            self.board.take_turns = self.board.on_gpu and not host.has_requests
            self.interceptors = [
                Interceptor(path, one, Watch(one, host.reads, host.modeless), device, self.board)
                for path, one in modules.items()
            ]
            self.roots = list(self.interceptors)
            for root in self.roots:
                root.stepper = self._stepper(root)
            for root in self.roots:
                root.install()
        except Exception as error:  # noqa: BLE001 - tuning never fails a request
            self.give_up(error)

    def _stepper(self, root: Interceptor) -> Stepper | None:
        own, beside = {root.path: root.module}, (root.watch, self.device, self.board)
        if not (step := decoding_steps(own).get(root.path + SUFFIX)):
            return None
        self.interceptors.append(steps := Interceptor(root.path + SUFFIX, step, *beside))
        encoder, path = None, root.path + ENCODER
        if module := encoders(own).get(path):
            self.interceptors.append(encoder := Interceptor(path, module, *beside))
            self.inner, encoder.is_child = (*self.inner, path), True
        return Stepper(step, steps, encoder, self.board)

    def give_up(self, error: Exception) -> None:
        self.board.faults.counts["starting"] += 1
        self.board.off = what = one_line(error)
        kind = "setting" if isinstance(error, ServeTuneError) else "module"
        vague = Refusal(kind, what, "Mend that, then load the model again.")
        self.refusal = error.refusal if isinstance(error, Untunable) else vague
        log.error("servetune: %s is served untuned: %s", self.host.name, what)

    @property
    def states(self) -> list[SignatureState]:
        """The busiest first."""
        states = [state for i in self.interceptors for state in list(i.states.values())]
        return sorted(states, key=lambda state: -state.calls)
