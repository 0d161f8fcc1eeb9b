"""YAML as people type it: nodes with their lines, numbers as spelt, and errors as sentences."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from servetune.errors import ServeTuneError
from servetune.quantities import as_typed

Entry = tuple[yaml.Node, yaml.Node]

ODD_SPACE = re.compile(r"[^\S \t\r\n]|[\u200b\u2060\ufeff]")
"""What looks like a space, or like nothing, and is a letter to YAML."""
FAULTS = (yaml.YAMLError, ValueError, LookupError, AttributeError)
"""What PyYAML raises. The last three come from values such as `2026-13-01` and `!!bool x`."""
_DEEPEST = 100  # TorchServe's own parser stops at 50.
_TOO_DEEP = f"nested more than {_DEEPEST} levels deep"


class TooDeep(yaml.MarkedYAMLError):
    """Raised well before Python's stack would run out."""


class _Loader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._depth > _DEEPEST:
            raise TooDeep(problem=_TOO_DEEP, problem_mark=self.peek_event().start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def _number(loader: Any, node: Any) -> object:
    return as_typed(node.value, yaml.SafeLoader.yaml_constructors[node.tag](loader, node))


_Loader.add_constructor("tag:yaml.org,2002:int", _number)
_Loader.add_constructor("tag:yaml.org,2002:float", _number)


def text_of(content: bytes, name: str) -> str:
    """The text that PyYAML reads in a file, with LF line ends."""
    try:
        text = Reader(content).prefix(len(content))
    except ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise ServeTuneError(
            f"{name}, line {line}: not UTF-8 text, which TorchServe expects ({error.reason}). "
            "Save the file as plain UTF-8."
        ) from None
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff").removesuffix("\0"))


def compose(text: str) -> yaml.Node | None:
    return yaml.compose(text, _Loader)


def construct(node: yaml.Node) -> object:
    """The node's value, in which a number that can be read in two ways is still text."""
    return _Loader("").construct_document(node)


def entries(node: yaml.Node | None) -> list[Entry]:
    return list(node.value) if isinstance(node, yaml.MappingNode) else []


def line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def repeated(top: list[Entry]) -> tuple[str, int, int] | None:
    """A dotted key that is given twice, at any depth, and its two lines."""
    pending, seen = [("", top)], set()
    while pending:
        path, below = pending.pop()
        lines: dict[str, int] = {}
        for key, value in below:
            word = f"{path}{key.value}"
            if word in lines:
                return word, lines[word], line_of(key)
            lines[word] = line_of(key)
            if value not in seen:
                seen.add(value)
                pending.append((f"{word}.", entries(value)))
    return None


@contextmanager
def explained(name: str, text: str) -> Iterator[None]:
    """Turns whatever PyYAML raises about `text` into a ServeTuneError."""
    try:
        yield
    except RecursionError:  # Aliases nest without brackets.
        raise ServeTuneError(f"{name} is {_TOO_DEEP}. Flatten it.") from None
    except FAULTS as error:
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        marks = [getattr(error, kind, None) for kind in ("problem_mark", "context_mark")]
        lines = [mark.line for mark in marks if mark]
        odd = [n for n, line in enumerate(text.split("\n")) if ODD_SPACE.search(line)]
        remedy = "Correct it and archive again."
        if "'\\t'" in problem:
            remedy = "Use spaces, not tabs."
        elif near := [n for n in odd if lines and min(lines) - 1 <= n <= max(lines)]:
            remedy = f"Line {near[0] + 1} has a no-break or invisible space: type plain spaces."
        where = f"{name}, line {lines[0] + 1}" if lines else name
        raise ServeTuneError(f"{where}: not valid YAML ({problem}). {remedy}") from None
