"""Editing some keys of a model config, above all `servetune:`, and nothing else in it.

TorchServe reads the file twice, with SnakeYAML and with PyYAML, and the two disagree about
values such as `1e3`. So the rest of the file is never loaded and dumped: it keeps its spelling.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

import yaml

from servetune.errors import ServeTuneError
from servetune.hosts.torchserve import strict_yaml
from servetune.hosts.torchserve.config_file import ConfigFile
from servetune.quantities import THOUSANDS
from servetune.settings import SECTION


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """The `--set KEY=VALUE` options. A value is read as YAML, as it would be in the file."""
    overrides: dict[str, object] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise ServeTuneError(
                f"--set {assignment!r}: expected KEY=VALUE, such as --set min_samples=500."
            )
        value = _value(key, text)
        for earlier, given in overrides.items():
            old, new = (f"{name.removeprefix(f'{SECTION}.')}." for name in (earlier, key))
            if old.startswith(new) and given != value:
                raise ServeTuneError(
                    f"{earlier} is given twice, and the first would be ignored. Keep one. "
                    "A list goes in one value, as in precisions=fp16,int8."
                )
        overrides[key] = value
    return overrides


def _value(key: str, text: str) -> object:
    try:
        node = strict_yaml.compose(text)
        if repeat := strict_yaml.repeated(strict_yaml.entries(node)):
            raise ServeTuneError(f"{key}.{repeat[0]} is given twice. Keep one.")
        return strict_yaml.construct(node) if node else text
    except (strict_yaml.TooDeep, RecursionError):
        raise ServeTuneError(
            f"The value of {key} is nested too deeply. Give a word, a number or a plain list."
        ) from None
    except strict_yaml.FAULTS:
        return text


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


class ModelConfig(ConfigFile):
    """A model config that can be written again."""

    def with_section(self, section: Mapping[str, Any]) -> bytes:
        """The file, in UTF-8, with `section` in place of the present one."""
        return self._with(SECTION, dict(section))

    def with_keys(self, keys: Mapping[str, object]) -> ModelConfig:
        """With other values for some of TorchServe's own keys."""
        config = self
        for key, value in keys.items():
            config = ModelConfig(config._with(key, value), self.name, self._code)
        return config

    def _with(self, name: str, value: object) -> bytes:
        ours = yaml.dump({name: value}, Dumper=_Dumper, sort_keys=False)
        wanted = {**self.values, **yaml.safe_load(ours)}
        spliced = self._spliced(name, ours)
        with strict_yaml.explained(self.name, self.text):
            with suppress(yaml.YAMLError):
                # Dumps are sorted, and equal for NaN too.
                if yaml.safe_dump(yaml.safe_load(spliced)) == yaml.safe_dump(wanted):
                    return spliced.encode()
            # Braces, an indented top level or shared anchors: keep the nodes, lose the comments.
            kept = [entry for entry in self.entries if entry[0].value != name]
            added = cast(yaml.MappingNode, yaml.compose(ours)).value
            root = yaml.MappingNode("tag:yaml.org,2002:map", kept + added)
            return yaml.serialize(root, allow_unicode=True, encoding="utf-8")

    def _spliced(self, name: str, ours: str) -> str:
        for key, value in self.entries:
            if key.value == name:
                return self.text[: key.start_mark.index] + ours + self._after(value)
        ended = not self.text or self.text.endswith("\n")
        return self.text + ("" if ended else "\n") + ours

    def _after(self, node: yaml.Node) -> str:
        """The text from the line after `node`, with the comments that head the next key."""
        while isinstance(node, yaml.CollectionNode) and node.value and not node.flow_style:
            last = node.value[-1]
            node = last[1] if isinstance(node, yaml.MappingNode) else last
        rest = self.text[node.end_mark.index :]
        return rest if node.end_mark.column == 0 else rest.partition("\n")[2]


class _Dumper(yaml.SafeDumper):
    """Writes no anchors, whose names could clash with those in the rest of the file."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_float(self, data: float) -> yaml.ScalarNode:
        node = super().represent_float(data)
        if THOUSANDS.fullmatch(node.value):  # A worker would ask what 1.125 means.
            node.value += "0"
        return node


_Dumper.add_representer(float, _Dumper.represent_float)
_Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(str(text)))
