"""What a call of a module can reach of the user's own code, and of the values that it reads.

A notebook has no file to take a checksum of, and a script's helpers and options may be anywhere.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import inspect
import sys
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property, partial, partialmethod
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from servetune.data import digest
from servetune.hosting import Read
from servetune.hosts.inprocess.scripts import is_own, is_own_module
from servetune.model.identity import tensor_bytes
from servetune.model.notices import is_dense

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype)
_STORES = ("STORE_GLOBAL", "STORE_ATTR")
_NO_PART_OF_A_CALL = {"__init__", "__setattr__", "__delattr__", "__repr__"}


class OwnCode:
    """An attribute, of whatever object, is followed once some reached code has its name."""

    def __init__(self, module: nn.Module) -> None:
        self.names = {"forward"}
        self._written: set[str] = set()
        self._reads: list[Read] = []
        self._unread: list[tuple[Mapping[str, Any], set[str], bool]] = []
        """Namespaces, the names not yet followed, and whether they are to be polled."""
        self._unpolled = {id(layer) for layer in module.modules()}
        """The layers, which are watched, and the items of containers, which may be many."""
        self._layers = frozenset(self._unpolled)
        self._fields: set[str] = set()
        """The names that some code does more with than call."""
        self._seen: dict[int, object] = {}
        marks: list[object] = []
        queue: list[object] = [*module.modules()]
        while queue:
            for value in queue:  # it grows
                if (mark := _mark(value)) is not None:
                    marks.append(mark)
                elif id(value) not in self._seen:
                    self._seen[id(value)] = value
                    queue += self._parts(value)
            queue = [*self._named()]
        self.digest = digest(marks)

    @property
    def reads(self) -> tuple[Read, ...]:
        """Outside the layers. What the code itself writes is a cache or a count."""
        return tuple(read for read in self._reads if read.name not in self._written)

    def _named(self) -> Iterator[object]:
        for space, left, polled in self._unread:
            for name in sorted(left & self.names):
                if name not in self._fields and not _is_method(space.get(name)):
                    continue  # x.size(0) reads no other object's size
                left.remove(name)
                if polled or name != "training":  # eval() may yet come
                    yield self._read(space, name) if polled else space.get(name)

    def _read(self, space: Mapping[str, Any], name: str) -> object:
        self._reads.append(read := Read(space, name, space.get(name)))
        return read.value

    def _hold(self, owner: object) -> None:
        space = vars(owner)
        names = {name for name in list(space) if str(name)[:2] != "__"}
        self._unread.append((space, names, id(owner) not in self._unpolled))

    def _parts(self, value: Any) -> Iterator[object]:
        kind = type(value)
        if kind is CodeType:
            words = [c for c in value.co_consts if type(c) is str]
            steps = list(dis.get_instructions(value))
            self.names.update(value.co_names, words)
            self._fields.update(words, (s.argval for s in steps if _reads_field(s)))
            self._written.update(s.argval for s in steps if s.opname in _STORES)
            yield from (value.co_code, *value.co_names, *value.co_consts)
        elif kind is FunctionType:
            yield vars(value).get("__wrapped__")
            yield from self._function(value)
        elif kind in (MethodType, staticmethod, classmethod):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif kind is property:
            yield value.fget
        elif kind in (partial, partialmethod):
            yield from (value.func, value.args, value.keywords)
        elif kind is cached_property:
            yield value.func
        elif issubclass(kind, type):
            yield from self._class(value)
        elif issubclass(kind, ModuleType):
            if is_own_module(value):
                self._hold(value)
        elif issubclass(kind, (set, frozenset)):
            yield from sorted(repr(item) for item in value if type(item) in _CONSTANTS)
        else:
            yield from self._object(value)

    def _function(self, function: FunctionType) -> Iterator[object]:
        if not is_own(function.__code__):
            yield function.__qualname__
            return
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield from (self._read(function.__globals__, name) for name in globals_of(function))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is still empty
                yield cell.cell_contents

    def _class(self, kind: type) -> Iterator[object]:
        """Python, or a library's base class, calls some methods with no word from the user."""
        yield kind.__qualname__
        if _is_own_class(kind):
            theirs = [base for base in kind.__mro__ if not _is_own_class(base)]
            for name, member in sorted(vars(kind).items()):
                is_called = name[:2] == "__" or any(name in vars(base) for base in theirs)
                if is_called and callable(member) and name not in _NO_PART_OF_A_CALL:
                    yield self._read(vars(kind), name)
            self._hold(kind)
            yield from kind.__bases__

    def _object(self, value: Any) -> Iterator[object]:
        kind = type(value)
        yield kind
        if issubclass(kind, (dict, list, tuple)):
            items = [*chain(*dict.items(value))] if issubclass(kind, dict) else [*value]
            self._unpolled.update(map(id, items))
            yield from items
        if issubclass(kind, nn.Module):
            fields = vars(value)
            yield from filter(callable, list(fields.values()))
            if id(value) not in self._layers:
                yield from (*value.parameters(False), *value.buffers(False), *value.children())
        if kind.__dictoffset__:
            self._hold(value)
            yield vars(value).get("__wrapped__")
        yield from (getattr(value, name, None) for name in _own_slots(kind))


def globals_of(function: FunctionType) -> list[str]:
    """The names of those that it reads."""
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    steps = (step for code in codes for step in dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    return sorted(name for name in names if name in function.__globals__ and name[:2] != "__")


def _reads_field(step: dis.Instruction) -> bool:
    """From Python 3.12, the same instruction loads a method, and then its text says so."""
    return step.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and "NULL" not in step.argrepr


def _is_method(value: object) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


def _mark(value: Any) -> object:
    """What stands for a plain value in the digest. None for anything else."""
    kind = type(value)
    if kind in _CONSTANTS or issubclass(kind, (np.generic, enum.Enum)):
        return repr(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.shape, zlib.crc32(value.tobytes())
    if issubclass(kind, Tensor) and is_dense(value):
        return [*value.shape, *map(zlib.crc32, tensor_bytes(value))]
    return None


def _is_own_class(kind: type) -> bool:
    return is_own_module(sys.modules.get(kind.__module__))


def _own_slots(kind: type) -> list[str]:
    return [name for name in vars(kind).get("__slots__", ()) if _is_own_class(kind)]
