"""A root's own code, run with engines in place of its parts."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from servetune.backends.runner import Declined, Runner, Then
from servetune.model import notices, structure
from servetune.model.attributes import CONFIGS
from servetune.model.discovery import unwrapped
from servetune.model.twins import Twin, autocast_of
from servetune.store.manifests import Route
from servetune.traffic.drift import OUTSIDE_PROFILES
from servetune.traffic.layout import Shapes
from servetune.traffic.signature import Signature
from servetune.versions import zip_equal

if TYPE_CHECKING:
    from servetune.model.route import LoadedRoute

OTHER_RESULT = "a result of another structure than was proved"
WROTE = "the module's code set an attribute that its parts' engines would not see"


class _GivenUp(BaseException):
    """Unwinds the root's code. No `except Exception` there takes it for a failure of its own."""


class PartsRunner(Runner):
    """If any part's engine turns its call away, so is the root's: no other mix was gated."""

    def __init__(
        self, route: Route, root: nn.Module, loaded: Sequence[LoadedRoute], device: torch.device
    ) -> None:
        self.input_names = route.signature.names
        self.output_names = [rule.name for rule in route.outputs.rules]
        self._root, self._device, self._kind = unwrapped(root), device, device.type
        self._arguments, self._autocast = _key(route.signature, device)
        self._structure = route.outputs.structure
        self._proved: structure.Node | None = None
        self._ways = {
            (part.path, *_key(part.route.signature, device)): (
                engine,
                structure.revive(part.result, device),
            )
            for part, engine in zip_equal(route.parts, loaded)
        }
        self._paths, self._writes = {part.path for part in route.parts}, 0
        layers = [
            layer for path in self._paths for layer in self._root.get_submodule(path).modules()
        ]
        configs = [vars(layer).get(name) for layer in layers for name in CONFIGS]
        self._heard = {id(one): one for one in (*layers, *configs) if hasattr(one, "__dict__")}
        for owner in self._heard.values():
            notices.listen(owner, self)

    def writing(self, owner: Any, name: str, value: object) -> None:
        """See `notices.Listener`. The root may set a switch in a part just for one call."""
        self._writes += 1

    def rearranging(self, owner: Any) -> None:
        self._writes += 1

    def run(
        self, inputs: Sequence[Tensor], shapes: Shapes | None = None, then: Then | None = None
    ) -> Any:
        faults: list[Exception] = []
        writes = self._writes

        def answer(path: str, _: object, /, *args: Any, **kwargs: Any) -> Any:
            try:
                if self._writes != writes or not twin.is_untouched():
                    raise Declined(WROTE)
                return self._answer(path, args, kwargs)
            except Exception as error:
                faults.append(error)
                raise _GivenUp from error

        twin = Twin(self._root, self._paths, answer)
        args, kwargs = structure.build(self._arguments, iter(inputs))
        autocast = torch.autocast(self._kind, self._autocast, enabled=self._autocast is not None)
        with contextlib.suppress(_GivenUp), torch.no_grad(), autocast:
            result = twin.forward(*args, **kwargs)
        if faults:  # also where the root's code has swallowed everything
            raise faults[0]
        if not twin.is_untouched():
            raise Declined(WROTE)
        outputs: list[Tensor] = []
        if (node := structure.flatten(result, outputs)) != self._proved:
            if structure.structure_id(node) != self._structure:
                raise Declined(OTHER_RESULT)
            self._proved = node
        try:
            return then(outputs) if then else outputs
        finally:
            if self._kind == "cuda":
                torch.cuda.current_stream(self._device).synchronize()

    def _answer(self, path: str, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs: list[Tensor] = []
        key = path, structure.flatten_call(args, kwargs, inputs), autocast_of(self._kind)
        if key not in self._ways:
            raise Declined(OUTSIDE_PROFILES)
        engine, result = self._ways[key]
        return structure.build(result, iter(engine([tensor.detach() for tensor in inputs])))

    def maintain(self) -> bool:
        return any(engine.runner.maintain() for engine, _ in self._ways.values())

    def close(self) -> None:
        for engine, _ in self._ways.values():
            engine.close()


def _key(signature: Signature, device: torch.device) -> tuple[structure.Node, torch.dtype | None]:
    autocast = getattr(torch, signature.autocast) if signature.autocast else None
    return structure.revive(signature.arguments, device), autocast
