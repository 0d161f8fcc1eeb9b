"""Finding settings that are outside the `servetune:` section, among the handler's own keys.

A key counts only if its value would suit the setting and change something. It is surely ours if
few would choose its name, or if it directly follows the section, unless the archive's code uses
that name. Any other is in doubt, and is only worth a note.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

import yaml
from pydantic import BaseModel, ValidationError

from servetune.errors import did_you_mean
from servetune.hosts.torchserve.strict_yaml import ODD_SPACE, Entry, construct, entries, line_of
from servetune.quantities import AMBIGUOUS
from servetune.settings import SECTION, GateSettings, Settings

_EVERYDAY = {
    *("modules", "store", "min_samples", "max_samples", "calibration", "cooldown", "builder"),
    *("search_time", "outputs", "metric", "max_metric", "max_error", "min_neighbours"),
}
"""Names that handlers use for their own ends, with values like ours."""


class Stray(NamedTuple):
    line: int
    sure: bool
    message: str


def _letters(word: object) -> str:
    return re.sub(r"[^a-z0-9.]", "", word.lower()) if isinstance(word, str) else ""


_PATHS = {_letters(name): name for name in Settings.model_fields if name != "handler"} | {
    _letters(prefix + name): f"gate.{name}"
    for name in GateSettings.model_fields
    for prefix in ("", "gate.")
}


def _resembles(word: object, name: str) -> bool:
    return bool(did_you_mean(_letters(word), [name], cutoff=0.85))


def _has_odd_space(key: yaml.Node) -> bool:
    return isinstance(key.value, str) and ODD_SPACE.search(key.value) is not None


def _walk(top: list[Entry], skip: Callable[[yaml.Node], bool]) -> Iterator[Entry]:
    """Every entry at any depth, in the file's order. What is below a `skip` key is left out."""
    pending: list[tuple[yaml.Node | None, yaml.Node]] = [*reversed(top)]
    seen = set()
    while pending:
        key, value = pending.pop()
        if key:
            yield key, value
        if value not in seen and not (key and skip(key)):
            seen.add(value)
            items = value.value if isinstance(value, yaml.SequenceNode) else []
            pending += reversed([*entries(value), *((None, item) for item in items)])


def find_strays(
    top: list[Entry], section: object, code: Iterable[Callable[[], bytes]]
) -> Iterator[Stray]:
    """`top` is the file's top level, and `code` reads the archive's Python files."""
    keys = [key for key, _ in top]
    ours = next((key for key in keys if key.value == SECTION), None)
    following = set(
        takewhile(
            lambda key: _has_odd_space(key) or _letters(key.value) in {*_PATHS, "handler"},
            keys[keys.index(ours) + 1 :] if ours else [],
        )
    )
    source = functools.cache(lambda: b"\n".join(read() for read in code))
    judged = {ours}
    # Deeper down, and below other keys, it is the handler's own, or an anchor that is not used.
    near = {*keys, *(k for key, value in top if key.value == "handler" for k, _ in entries(value))}
    for key, value in _walk(top, judged.__contains__):
        if key is ours:
            continue
        if key in following and _has_odd_space(key):
            message = (
                f"{key.value!r} has no-break or invisible spaces, so it is outside the "
                f"'{SECTION}:' section and would be ignored. Indent it with plain spaces."
            )
            stray: Stray | None = Stray(line_of(key), True, message)
        elif _is_meant_as_section(key, value, key in keys):
            message = (
                f"{key.value!r} would be ignored. Call the section '{SECTION}:', start it in the "
                "first column, and indent the settings below it."
            )
            parked = ours and key in keys and _letters(key.value).partition(".")[0] != SECTION
            stray = Stray(line_of(key), not parked, message)
        else:
            stray = _judge(key, value, key in following if key in near else None, section, source)
        if stray:
            judged.add(key)
            yield stray


def _is_meant_as_section(key: yaml.Node, value: yaml.Node, on_top: bool) -> bool:
    head, _, rest = _letters(key.value).partition(".")
    if not _resembles(head, SECTION):
        return False
    names = [rest, *(_letters(inner.value) for inner, _ in entries(value))]
    if on_top:
        return any(names) or value.value == ""
    return any(name in _PATHS or name == "handler" for name in names)


def _judge(
    key: yaml.Node,
    node: yaml.Node,
    follows: bool | None,
    section: object,
    source: Callable[[], bytes],
) -> Stray | None:
    """`follows` is whether it directly follows the section, and None if it is far from there."""
    path = _PATHS.get(_letters(key.value))
    if path is None:
        return None
    group, _, name = path.rpartition(".")
    kind = GateSettings if group else Settings
    given = section.get(group) if group and isinstance(section, Mapping) else section
    inside = {name: given[name]} if isinstance(given, Mapping) and name in given else {}
    meant = _read(kind, {name: construct(node)})
    rare = name not in _EVERYDAY
    if meant is None and (not rare or name in ("mode", "gate")):
        return None
    if isinstance(meant, BaseModel) and meant == _read(kind, inside):
        return None
    # Much code has a "mode", so there the value tells.
    word = "observe" if name == "mode" else str(key.value).strip()
    used = re.search(rb"""["'.]%b\b""" % re.escape(word.encode()), source()) is not None
    if used and not rare:
        return None
    place = f"'{group}:' in that section" if group else "that line"
    found = f"{str(key.value).strip()} is outside the '{SECTION}:' section"
    if meant is not None and follows is not None and (rare or follows) and not (used or inside):
        message = (
            f"{found} and would be ignored. Indent it below {place}. If it is your handler's "
            f"own key, keep it and also set {path} in the section."
        )
        return Stray(line_of(key), True, message)
    message = f"{found}, so it is taken as your handler's own. If it is ours, put it below {place}."
    return Stray(line_of(key), False, message)


def _read(kind: type[BaseModel], values: Mapping[str, object]) -> BaseModel | str | None:
    """The settings; AMBIGUOUS if only a number's spelling is wrong; None if they do not suit."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        return AMBIGUOUS if all(fault["type"] == AMBIGUOUS for fault in error.errors()) else None


def meant_handler(top: list[Entry]) -> yaml.Node | None:
    """The value of what was meant as `servetune.handler`, wherever it has ended up."""
    everything = list(_walk(top, lambda _: False))
    below = [
        e for key, value in everything if _resembles(key.value, SECTION) for e in entries(value)
    ]
    for key, value in (*below, *top):
        named = _resembles(_letters(key.value).removeprefix(f"{SECTION}."), "handler")
        if named and value.tag.endswith(":str"):
            return value
    return None
