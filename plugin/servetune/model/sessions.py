"""A handler's ONNX Runtime session as a module, so that it is recorded and tuned like one."""

from __future__ import annotations

import hashlib
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from servetune.model.structure import is_shareable
from servetune.versions import zip_equal

_KINDS = ("float", "float16", "double", "int8", "uint8", "int16", "int32", "int64", "bool")
_TYPES = {f"tensor({kind})" for kind in _KINDS}
_ON_THE_CPU = {"CPUExecutionProvider", "AzureExecutionProvider"}  # the usual build lists both
_MAKING = threading.Lock()


class SessionModule(nn.Module):
    """Its only weight is the checksum of the model's files."""

    def __init__(self, session: Any) -> None:
        from servetune.backends.onnx import graph

        super().__init__()
        self.session, self.training = session, False
        self._inputs = frozenset(value.name for value in session.get_inputs())
        self._outputs = tuple(value.name for value in session.get_outputs())
        checksum = hashlib.sha256(session._model_bytes or b"")
        if self.file:
            for path in graph.model_files(self.file, graph.load_model(self.file, weights=False)):
                with path.open("rb") as file:
                    while block := file.read(2**20):
                        checksum.update(block)
        self.register_buffer("checksum", torch.tensor(list(checksum.digest()), dtype=torch.uint8))

    @property
    def file(self) -> Path | None:
        """None for a session that was made of bytes."""
        return Path(path) if (path := self.session._model_path) else None

    def forward(self, /, **inputs: Tensor) -> dict[str, Tensor]:
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        found = type(self.session).run(self.session, None, feed)
        return dict(zip_equal(self._outputs, map(torch.from_numpy, found)))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Any, run_options: Any = None
    ) -> Any:
        """Stands in for the session's. A call of any other form than the usual goes to that."""
        plain = isinstance(input_feed, Mapping) and input_feed.keys() == self._inputs
        listed = output_names is None or type(output_names) in (list, tuple)
        if plain and listed and run_options is None and all(map(is_shareable, input_feed.values())):
            wanted = output_names or self._outputs
            if all(name in self._outputs for name in wanted):
                found = self.forward(**{k: torch.from_numpy(v) for k, v in input_feed.items()})
                return [found[name].numpy(force=True) for name in wanted]
        return type(self.session).run(self.session, output_names, input_feed, run_options)


def is_session(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("onnxruntime"), "InferenceSession", None)


def module_of(session: Any) -> SessionModule | None:
    """From now on the session is run through it. None unless it maps tensors on the CPU."""
    with _MAKING:
        if patched := vars(session).get("run"):
            owner = getattr(patched, "__self__", None)
            return owner if isinstance(owner, SessionModule) else None
        types = {value.type for value in (*session.get_inputs(), *session.get_outputs())}
        if not (types <= _TYPES and set(session.get_providers()) <= _ON_THE_CPU):
            return None
        module = SessionModule(session)
        session.run = module.run
        return module
