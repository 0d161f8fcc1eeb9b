"""Prints the exported names and their public members, with the parameters of each callable."""

import dataclasses
import inspect
import json

import pydantic

import servetune


def plain(default):
    if isinstance(default, pydantic.BaseModel):
        return f"{type(default).__name__}({default.model_dump(exclude_defaults=True)})"
    return "a function" if inspect.isfunction(default) else repr(default)


def parameters(thing):
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):  # It cannot be called, or is built into Python.
        return []
    return [
        [each.name, each.kind.name, None if each.default is each.empty else plain(each.default)]
        for each in found
    ]


def members(kind):
    """Those that the package defines, and the protocols of containers."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("servetune")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    names |= {name for name in ("__getitem__", "__iter__", "__len__") if hasattr(kind, name)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return names


exports = {}
for name in servetune.__all__:
    thing = getattr(servetune, name)
    exports[name] = parameters(thing)
    for member in members(thing) if inspect.isclass(thing) else ():
        exports[f"{name}.{member}"] = parameters(getattr(thing, member, None))
print(json.dumps(exports))
