"""Which code is the user's own, and which of that a builder must not import."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import sys
import sysconfig
import traceback
from pathlib import Path
from types import CodeType, ModuleType

from torch import nn

_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD, _OURS = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2]


def scripts(module: nn.Module) -> list[ModuleType]:
    """The Python modules that have led to this call, and those of layers that no import finds.

    Also the user's modules that import one of these, or ServeTune, however indirectly.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    callers = [f for f in frames if not f.f_globals.get("__name__", "").startswith("servetune.")]
    names = {
        frame.f_globals.get("__name__")
        for frame in callers
        if frame.f_code.co_name == "<module>" or is_own(frame.f_code)
    }
    homes = {base.__module__ for layer in module.modules() for base in type(layer).__mro__}
    names |= {name for name in homes if not _is_importable(name.partition(".")[0])}
    loaded = dict(sys.modules)
    if callers and callers[0].f_globals.get("__package__") != "concurrent.futures":
        names.add(callers[0].f_globals.get("__name__"))  # an installed program
    imports = {name: _imports(one) for name, one in loaded.items() if is_own_module(one)}
    while more := {k for k, v in imports.items() if v & {*names, "servetune"}} - names:
        names |= more
    return [loaded[name] for name in loaded.keys() & {*names, "__main__", "__mp_main__"}]


def _imports(module: ModuleType) -> set[str]:
    found: set[str] = set()
    with contextlib.suppress(Exception):  # it has no source, or not that which was run
        for node in ast.walk(ast.parse(Path(vars(module)["__file__"]).read_bytes())):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, module.__package__)
                found.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
    return found


def _is_importable(package: str) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) for finder in finders)


def is_own(code: CodeType) -> bool:
    return not code.co_filename.startswith("<frozen") and not _is_installed(code.co_filename)


def is_own_module(module: object) -> bool:
    """A notebook's has no file, and nor has one that is built into Python or a library."""
    fields = getattr(module, "__dict__", {})
    package = str(fields.get("__name__")).partition(".")[0]
    file = fields.get("__file__") or getattr(sys.modules.get(package), "__file__", None)
    return package not in sys.builtin_module_names and not _is_installed(str(file or ""))


def _is_installed(file: str) -> bool:
    path = Path(file)
    return bool(_INSTALLED & {*path.parts}) or bool({_STANDARD, _OURS} & {*path.parents})
