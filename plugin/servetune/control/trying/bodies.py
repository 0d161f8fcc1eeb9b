"""Reading the requests to replay: a folder of bodies, JSON lines, or a text a line."""

from __future__ import annotations

import json
import mimetypes
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from servetune.control.text_files import read_text
from servetune.errors import ServeTuneError

JSON, TEXT, BYTES = "application/json", "text/plain", "application/octet-stream"
MOST_BYTES = 2 * 10**9
MOST_REQUESTS = 20_000

_FEWEST = 10
_HELD_OUT, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.2, 5, 500
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_FORMS = "Give --requests a folder with one body a file, JSON lines, or one text a line."


class Body(NamedTuple):
    content: bytes
    kind: str
    """Its content type."""
    source: str
    """The file, or the line."""

    @property
    def shown(self) -> str:
        text = "" if self.kind == BYTES else self.content[:400].decode(errors="ignore")
        return f"{self.source}: {text}" if text else self.source


def read_bodies(path: Path) -> list[Body]:
    """The distinct ones, up to `MOST_REQUESTS`."""
    distinct: dict[bytes, Body] = {}
    size = 0
    try:
        for body in _files(path) if path.is_dir() else _lines(path):
            if distinct.setdefault(body.content, body) is body:
                _check_size(path, size := size + len(body.content))
            if len(distinct) == MOST_REQUESTS:
                break
    except OSError as error:
        raise ServeTuneError(f"{error.filename or path}: {error.strerror}. {_FORMS}") from None
    if not distinct:
        raise ServeTuneError(f"{path} holds no request. {_FORMS}")
    return list(distinct.values())


def require_enough(count: int, min_samples: int, source: object) -> None:
    if count < max(min_samples, _FEWEST):
        lower = f", or pass --set min_samples={count}" if count >= _FEWEST else ""
        raise ServeTuneError(
            f"{source} has too few requests: {count:,} distinct, where "
            f"{max(min_samples, _FEWEST):,} are needed. Give more{lower}."
        )


def split(bodies: Sequence[Body]) -> tuple[list[Body], list[Body]]:
    """Those to tune on, and those to compare on: drawn by chance, and the same each time."""
    drawn = random.Random(0).sample(list(bodies), len(bodies))
    held = min(_MOST_HELD_OUT, max(_FEWEST_HELD_OUT, round(_HELD_OUT * len(drawn))))
    return drawn[held:], drawn[:held]


def _check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise ServeTuneError(f"{path} holds over {MOST_BYTES / 1e9:g} GB. Give a part of it.")


def _files(folder: Path) -> Iterator[Body]:
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if any(part[0] == "." or part.lower() in _CLUTTER for part in name.parts):
            continue
        if not path.is_file():
            continue
        _check_size(folder, path.stat().st_size)
        kind = mimetypes.guess_type(f"x{path.suffix}")[0]
        if kind not in (JSON, TEXT):
            content, kind = path.read_bytes(), BYTES
        elif (content := _text(path).strip().encode()) and kind == JSON:
            _parse(content.decode(), path, 1)
        if content:
            yield Body(content, kind, name.as_posix())


def _text(path: Path) -> str:
    _check_size(path, path.stat().st_size)
    return read_text(path, "Save it as UTF-8, or put binary bodies in a folder, one a file.")


def _lines(path: Path) -> Iterator[Body]:
    # A fence is left of text that was pasted from Markdown.
    text = re.sub(r"(?m)^\ufeff|^```\w*$", "", _text(path))
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    named = path.suffix.lower() in _JSON_LINES
    if not (named or 2 * sum(_is_container(line) for _, line in lines[:100]) > len(lines[:100])):
        yield from (Body(line.encode(), TEXT, f"line {number}") for number, line in lines)
        return
    values = list(_values(text, path))
    if len(values) == 1 and isinstance(only := values[0][1], list):
        values = [(f"item {number}", value) for number, value in enumerate(only, 1)]
    for source, value in values:
        if isinstance(value, str):
            yield Body(value.encode(errors="replace"), TEXT, source)
        else:
            content = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
            yield Body(content, JSON, source)


def _is_container(line: str) -> bool:
    return re.fullmatch(r'\{\s*".*\}|\[\s*[-\d"\[{].*\]', line) is not None


def _values(text: str, path: Path) -> Iterator[tuple[str, object]]:
    """One after another, each on one line or spread over several."""
    text = re.sub(r"(?m)^[ \t]*(#|//).*", "", text)
    start, line, end = re.compile(r"[^\s,]"), 1, 0
    while found := start.search(text, end):
        line += text.count("\n", end, found.start())
        value, end = _parse(text, path, line, found.start())
        yield f"line {line}", value
        line += text.count("\n", found.start(), end)


def _parse(text: str, path: Path, line: int, start: int = 0) -> tuple[object, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        why = getattr(error, "msg", "it is too long or too deeply nested")
        raise ServeTuneError(
            f"{path}, line {line}, does not start valid JSON ({why}). Mend it. Plain texts go "
            "in a .txt file."
        ) from None
