"""Reading a model config so that no setting in it is dropped or misread without a word.

Parsed YAML has lost its lines, its repeated keys and the spelling of its numbers. So a worker,
to which TorchServe hands only that, reads the file again.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from servetune.errors import ServeTuneError
from servetune.hosts.torchserve import strict_yaml
from servetune.hosts.torchserve.stray_settings import find_strays, meant_handler
from servetune.hosts.torchserve.strict_yaml import Entry, entries, line_of
from servetune.settings import SECTION, Settings, parse_settings
from servetune.store.baked import ADDED

log = logging.getLogger("servetune")


class ConfigFile:
    """A model config. Making one raises ServeTuneError for a setting that would be ignored.

    `name` is what messages call it. `code` reads the archive's Python files, which tell the
    handler's own keys from settings that have strayed. `notes` names the keys left in doubt.
    """

    def __init__(self, content: bytes, name: str, code: Iterable[Callable[[], bytes]] = ()) -> None:
        self.name, self._code = name, tuple(code)
        self.text = strict_yaml.text_of(content, name)
        with strict_yaml.explained(name, self.text):
            root = strict_yaml.compose(self.text)
            values = yaml.safe_load(self.text)
            if not isinstance(values, (dict, type(None))):
                raise ServeTuneError(
                    f"{name} holds a {type(values).__name__}, but a model config is a mapping. "
                    "Write one 'key: value' a line, with a space after the colon."
                )
            self.values: dict[Any, Any] = values or {}
            self.entries = entries(root)
            self._ours = [entry for entry in self.entries if entry[0].value == SECTION]
            if repeat := strict_yaml.repeated(self._ours):
                word, first, second = repeat
                raise ServeTuneError(
                    f"{name}: {word} is given twice, on lines {first} and {second}, "
                    "and the first would be ignored. Keep one."
                )
            # The value of the `servetune:` key, unchecked, or None.
            self.section: object = (
                strict_yaml.construct(self._ours[0][1]) if self._ours else self.values.get(SECTION)
            )
            strays = list(find_strays(self.entries, self.section, self._code))
        said = [(stray.sure, f"{name}, line {stray.line}: {stray.message}") for stray in strays]
        if any(sure for sure, _ in said):
            raise ServeTuneError("\n".join(message for sure, message in said if sure))
        self.notes = [message for _, message in said]

    def settings(self, section: object, given: Iterable[str] = ()) -> Settings:
        """Check this file's section, in which `--set` has replaced the dotted keys `given`."""
        replaced = [key.removeprefix(f"{SECTION}.") for key in given]

        def where(path: Sequence[str]) -> str:
            dotted = ".".join(path) + "."
            if any(dotted.startswith(f"{key}.") for key in replaced):
                return "--set"
            return self.where(path)

        return parse_settings(section, where)

    def where(self, path: Sequence[str]) -> str:
        """The file and line of a setting, or of the nearest key above it."""
        place, below = self.name, self._ours
        for word in (SECTION, *path):
            found: list[Entry] = [entry for entry in below if entry[0].value == word]
            if not found:
                break
            place, below = f"{self.name}, line {line_of(found[-1][0])}", entries(found[-1][1])
        return place


def worker_settings(model_dir: Path, section: object) -> Settings:
    """Raises ServeTuneError, with the line, for a wrong or stray setting."""
    path = _config_of(model_dir)
    if path is None:
        return parse_settings(section)
    config = ConfigFile(path.read_bytes(), path.name, _code_in(model_dir))
    if not config.settings(config.section).handler and (node := meant_handler(config.entries)):
        raise ServeTuneError(
            f"{path.name}, line {line_of(node)}: the handler is named outside the "
            f"'{SECTION}:' section. Indent it below that line."
        )
    for note in config.notes:
        log.warning("servetune: %s", note)
    return parse_settings(section)


def misplaced_handler(model_dir: Path) -> str | None:
    """The handler that a faulty config was meant to name, so that the model can still load."""
    with suppress(ServeTuneError, yaml.YAMLError, OSError):
        if path := _config_of(model_dir):
            text = strict_yaml.text_of(path.read_bytes(), path.name)
            for reading in (text, re.sub(strict_yaml.ODD_SPACE, " ", text)):
                if node := meant_handler(entries(strict_yaml.compose(reading))):
                    return str(node.value).strip()
    return None


def _code_in(model_dir: Path) -> Iterator[Callable[[], bytes]]:
    for top in model_dir.iterdir():
        if top.name not in ADDED:
            files = (top, *top.rglob("*.py"))
            yield from (f.read_bytes for f in files if f.suffix == ".py" and f.is_file())


def _config_of(model_dir: Path) -> Path | None:
    manifest = model_dir / "MAR-INF" / "MANIFEST.json"
    model = json.loads(manifest.read_bytes()).get("model") if manifest.is_file() else None
    name = model.get("configFile") if isinstance(model, Mapping) else None
    return model_dir / name if name else None
