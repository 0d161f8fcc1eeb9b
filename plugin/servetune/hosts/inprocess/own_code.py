"""The user's own code: which of it a builder must not import, and what of it a module runs."""

from __future__ import annotations

import contextlib
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import nn

from servetune.data import digest

_INSTALLED = {"site-packages", "dist-packages"}
_CONSTANTS = (type(None), bool, int, float, complex, str, bytes)


def scripts(module: nn.Module) -> list[ModuleType]:
    """The Python modules that have led to this call, and those of layers that no import finds."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    callers = [f for f in frames if not f.f_globals.get("__name__", "").startswith("servetune.")]
    names = {
        frame.f_globals.get("__name__")
        for frame in callers
        if frame is callers[0] or frame.f_code.co_name == "<module>" or is_own(frame.f_code)
    }
    homes = {base.__module__ for layer in module.modules() for base in type(layer).__mro__}
    names |= {name for name in homes if not _is_importable(name.partition(".")[0])}
    return [sys.modules[name] for name in sys.modules.keys() & {*names, "__mp_main__"}]


def _is_importable(package: str) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) for finder in finders)


def is_own(code: CodeType) -> bool:
    return not code.co_filename.startswith("<frozen") and not _is_installed(code.co_filename)


def _is_installed(file: str) -> bool:
    path = Path(file)
    return bool(_INSTALLED & {*path.parts}) or path.is_relative_to(sysconfig.get_path("stdlib"))


def own_code_digest(module: nn.Module) -> str:
    """Of the user's functions that its layers can reach, and of the constants that those read.

    A notebook has no file to take a checksum of, and a script's helpers may be in any file.
    """
    layers = list(module.modules())
    queue: list[object] = [type(layer) for layer in layers]
    queue += [value for layer in layers for value in vars(layer).values() if callable(value)]
    marks, seen = [], set()
    for value in queue:  # it grows
        if type(value) in _CONSTANTS:
            marks.append(repr(value))
        elif id(value) not in seen:
            seen.add(id(value))
            queue += _parts(value)
    return digest(marks)


def _parts(value: object) -> Iterator[object]:
    kind = type(value)
    if isinstance(value, CodeType):
        yield from (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, FunctionType):
        yield vars(value).get("__wrapped__")
        if is_own(value.__code__):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, *_read_by(value))
    elif isinstance(value, (MethodType, staticmethod, classmethod)):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, type):
        if _is_own_module(sys.modules.get(value.__module__)):
            members = sorted(vars(value).items())
            yield from (
                *value.__bases__,
                {k: v for k, v in members if k[:2] != "__" or callable(v)},
            )
    elif kind is dict and isinstance(value, dict):
        yield from (part for item in list(value.items()) for part in item)
    elif kind in (list, tuple) and isinstance(value, (list, tuple)):
        yield from value
    elif isinstance(value, (set, frozenset)):
        yield from sorted(repr(item) for item in value if type(item) in _CONSTANTS)
    else:
        yield kind


def _is_own_module(module: ModuleType | None) -> bool:
    """A notebook's has no file, and nor has one that is built into Python."""
    if module is not None and module.__name__ in sys.builtin_module_names:
        return False
    return not _is_installed(getattr(module, "__file__", None) or "")


def _read_by(function: FunctionType) -> Iterator[object]:
    """Its globals, those of the user's modules among them, and what it has closed over."""
    codes, spaces = [function.__code__], [function.__globals__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    names = sorted({name for code in codes for name in code.co_names if name[:2] != "__"})
    for space in spaces:
        for value in (space[name] for name in names if name in space):
            if not isinstance(value, ModuleType):
                yield value
            elif _is_own_module(value) and all(vars(value) is not known for known in spaces):
                spaces.append(vars(value))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            yield cell.cell_contents
