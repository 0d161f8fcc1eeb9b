"""Telling the model's own keys and option words from those that only a request can have given."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import nn

from servetune.model.structure import words
from servetune.store.target import TargetStore
from servetune.traffic.signature import Signature

# Tokenizers and processors give these, also to models that take them in `**kwargs` unread.
_CONVENTIONAL = {"token_type_ids", "attention_mask", "position_ids", "pixel_mask"}
_SMALL_FILE = 2**16


class Vocabulary:
    """A word is the model's own if its code or its configuration spells it out."""

    def __init__(self, modules: Sequence[nn.Module], model_dir: Path | None) -> None:
        self._modules, self._model_dir = modules, model_dir
        self._foreign: dict[str, bool] = {}

    def mark(self, signatures: Iterable[Signature], store: TargetStore) -> None:
        """Tell the store which have other words, for `purge` and the public status."""
        for signature in signatures:
            key = signature.id
            if key not in self._foreign:
                self._foreign[key] = self._lacks_any(words(signature.arguments) - _CONVENTIONAL)
            if self._foreign[key]:
                store.mark_worded(key)

    def _lacks_any(self, wanted: set[str]) -> bool:
        missing = {word.encode(errors="backslashreplace") for word in wanted}
        for text in self._texts() if missing else ():
            missing -= {word for word in missing if _spells(text, word)}
        return bool(missing)

    def _texts(self) -> Iterator[bytes]:
        files: set[Path] = set()
        if folder := self._model_dir:
            files |= {file for kind in ("*.py", "*/*.py", "*.y*ml") for file in folder.glob(kind)}
            # A large one is a tokenizer's, which spells every word.
            files |= {file for file in folder.glob("*.json") if file.stat().st_size < _SMALL_FILE}
        parts = [part for module in self._modules for part in module.modules()]
        for module in self._modules:
            named = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
            yield " ".join(name for name, _ in named).encode()
        for kind in {base for part in parts for base in type(part).__mro__}:
            if file := getattr(sys.modules.get(kind.__module__), "__file__", None):
                files.add(Path(file))
        yield from (file.read_bytes() for file in files if file.is_file())
        for part in parts:
            if isinstance(part, torch.jit.ScriptModule):
                with contextlib.suppress(AttributeError, RuntimeError):
                    yield part.code.encode()


def _spells(text: bytes, word: bytes) -> bool:
    return word in text and bool(re.search(rb"(?<!\w)%s(?!\w)" % re.escape(word), text))
