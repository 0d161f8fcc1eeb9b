"""Editing the `servetune:` section of a model config, and nothing else in it.

TorchServe reads the file twice, with SnakeYAML and with PyYAML, and the two disagree about
values such as `1e3`. So the rest of the file is never loaded and dumped: it keeps its spelling.
"""

from __future__ import annotations

import codecs
import difflib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

import yaml

from servetune.errors import ServeTuneError
from servetune.settings import Settings

SECTION = "servetune"


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """The `--set KEY=VALUE` options. A value is read as YAML, as it would be in the file."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not (key and equals and value):
            raise ServeTuneError(
                f"--set {assignment!r}: expected KEY=VALUE, such as --set min_samples=500."
            )
        try:
            overrides[key] = yaml.safe_load(value)
        except (yaml.YAMLError, ValueError):
            overrides[key] = value
    return overrides


def apply_overrides(section: Mapping[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    """A copy of `section` with the dotted keys set. An output's name may itself hold dots."""

    def put(into: object, path: list[str], value: object) -> dict[str, Any]:
        copy = dict(into) if isinstance(into, Mapping) else {}
        copy[path[0]] = put(copy.get(path[0]), path[1:], value) if path[1:] else value
        return copy

    result = dict(section)
    for key, value in overrides.items():
        result = put(result, key.removeprefix(f"{SECTION}.").split(".", 2), value)
    return result


class ModelConfig:
    """A model config's text. `name` is what error messages call it."""

    def __init__(self, content: bytes, name: str) -> None:
        self._name = name
        self._text = self._decode(content)
        try:
            self._root = yaml.compose(self._text, yaml.SafeLoader)
            values = yaml.safe_load(self._text)
        except (yaml.YAMLError, ValueError) as error:
            raise self._invalid(error) from None
        if not isinstance(values, dict | None):
            raise ServeTuneError(
                f"{name} holds a {type(values).__name__}, but a model config is a mapping. "
                "Write one 'key: value' a line, with a space after the colon."
            )
        self._values: dict[Any, Any] = values or {}
        self._entries = self._root.value if isinstance(self._root, yaml.MappingNode) else []
        self._check_keys()

    @property
    def section(self) -> object:
        """The value of the `servetune:` key, unchecked, or None."""
        return self._values.get(SECTION)

    def with_section(self, section: Mapping[str, Any]) -> bytes:
        """The file, in UTF-8, with `section` in place of the present one."""
        wanted = {**self._values, SECTION: dict(section)}
        ours = yaml.dump({SECTION: wanted[SECTION]}, Dumper=_Dumper, sort_keys=False)
        spliced = self._spliced(ours)
        with suppress(yaml.YAMLError):
            if _canonical(yaml.safe_load(spliced)) == _canonical(wanted):
                return spliced.encode()
        # Braces, an indented top level or shared anchors: keep the nodes, lose the comments.
        kept = [entry for entry in self._entries if entry[0].value != SECTION]
        added = cast(yaml.MappingNode, yaml.compose(ours)).value
        root = yaml.MappingNode("tag:yaml.org,2002:map", kept + added)
        return yaml.serialize(root, allow_unicode=True, encoding="utf-8")

    def _spliced(self, ours: str) -> str:
        for key, value in self._entries:
            if key.value == SECTION:
                return self._text[: key.start_mark.index] + ours + self._after(value)
        ended = not self._text or self._text.endswith("\n")
        return self._text + ("" if ended else "\n") + ours

    def _after(self, node: yaml.Node) -> str:
        """The text from the line after `node`, with the comments that head the next key."""
        while isinstance(node, yaml.CollectionNode) and not node.flow_style:
            last = node.value[-1]
            node = last[1] if isinstance(node, yaml.MappingNode) else last
        rest = self._text[node.end_mark.index :]
        return rest if node.end_mark.column == 0 else rest.partition("\n")[2]

    def _decode(self, content: bytes) -> str:
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            return re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig"))
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise ServeTuneError(
                f"{self._name}, line {line}: not UTF-8, which TorchServe expects. "
                "Save the file as UTF-8."
            ) from None

    def _invalid(self, error: Exception) -> ServeTuneError:
        mark = getattr(error, "problem_mark", None)
        where = f"{self._name}, line {mark.line + 1}" if mark else self._name
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        remedy = "Use spaces, not tabs." if "'\\t'" in problem else "Correct it and archive again."
        return ServeTuneError(f"{where}: not valid YAML ({problem}). {remedy}")

    def _check_keys(self) -> None:
        """Name the slips that would otherwise drop a setting without a word."""
        ours = [entry for entry in self._entries if entry[0].value == SECTION]
        self._check_repeats(ours, "", frozenset())
        for key, _ in self._entries:
            word, where = str(key.value), f"{self._name}, line {key.start_mark.line + 1}"
            if word != SECTION and (
                word.startswith(f"{SECTION}.")
                or difflib.get_close_matches(word.lower(), [SECTION], cutoff=0.85)
            ):
                raise ServeTuneError(
                    f"{where}: {word!r} would be ignored. Call the section '{SECTION}:' and "
                    "indent the settings below it."
                )
            if ours and self.section is None and word in Settings.model_fields.keys() - {"handler"}:
                raise ServeTuneError(
                    f"{where}: {word} is outside the empty '{SECTION}:' section. Indent it."
                )

    def _check_repeats(self, entries: list[Any], path: str, parents: frozenset[int]) -> None:
        lines: dict[str, int] = {}
        for key, value in entries:
            word, line = f"{path}{key.value}", key.start_mark.line + 1
            if word in lines:
                raise ServeTuneError(
                    f"{self._name}: {word} is given twice, on lines {lines[word]} and {line}, "
                    "and the first would be ignored. Keep one."
                )
            lines[word] = line
            if isinstance(value, yaml.MappingNode) and id(value) not in parents:
                self._check_repeats(value.value, f"{word}.", parents | {id(value)})


class _Dumper(yaml.SafeDumper):
    """Writes no anchors, whose names could clash with those in the rest of the file."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def _canonical(values: object) -> str:
    return yaml.safe_dump(values)  # Sorted, and equal for NaN too.
