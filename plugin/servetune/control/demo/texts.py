"""The demo's traffic: the user's file, or prose that every Python carries."""

from __future__ import annotations

import csv
import io
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

from servetune.control.text_files import read_text
from servetune.errors import ServeTuneError

_TEXT_NAMES = ("text", "sentence", "review", "query", "question", "comment", "message", "content")
_LABEL_NAMES = ("label", "category", "class", "target", "sentiment", "intent")

_Row = tuple[int, list[str]]  # The line that it ends on, and its cells.


@dataclass(frozen=True)
class Texts:
    """Requests to send. A label is empty where the row has none."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] | None = None


def python_prose() -> Texts:
    """The distinct sentences of the language reference, which `help()` shows, shuffled."""
    from pydoc_data.topics import topics

    found = set()
    for topic in topics.values():
        for paragraph in re.split(r"\n\s*\n", topic):
            for sentence in re.split(r"(?<=[.!?:])\s+(?=[A-Z])", " ".join(paragraph.split())):
                words = sentence.split()
                if 3 <= len(words) <= 80 and sum(map(str.isalpha, words)) > 0.6 * len(words):
                    found.add(sentence)
    texts = sorted(found)
    random.Random(0).shuffle(texts)
    return Texts(tuple(texts))


def read_texts(path: Path) -> Texts:
    """One text a line, or a table (.csv, .tsv, or tabs throughout) with or without a header."""
    try:
        content = read_text(path, "Save the file as UTF-8 text or CSV.")
    except OSError as error:
        raise ServeTuneError(f"{path}: {error.strerror}. Give --traffic a text file.") from None
    content = re.sub(r"(?m)^```\w*$", "", content)  # The fence of text pasted from Markdown.
    lines = [line.strip() for line in content.split("\n") if line.strip()]
    tabbed = sum("\t" in line for line in lines) > 0.9 * len(lines)
    if lines and (tabbed or path.suffix.lower() in (".csv", ".tsv")):
        found = _from_table(path, _best_rows(path, content))
    else:
        found = Texts(tuple(lines))
    if not found.texts:
        raise ServeTuneError(f"{path} holds no text. Put one request's text on each line.")
    return found


def class_names(labels: Sequence[str], classes: Mapping[int, str]) -> list[str | None] | None:
    """The model's class for each label, by name or by number, unless most labels match none."""
    by_name = {name.casefold(): name for name in classes.values()}

    def match(label: str) -> str | None:
        with suppress(ValueError, KeyError):
            return by_name.get(label.casefold()) or classes[float(label)]  # type: ignore[index]
        return None

    names = [match(label) for label in labels]
    matched = sum(name is not None for name in names)
    return names if matched > 0.9 * sum(map(bool, labels)) else None


def _parse(content: str, delimiter: str, quoted: bool) -> list[_Row]:
    reader = csv.reader(
        io.StringIO(content),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [row for row in rows if any(row[1])]


def _best_rows(path: Path, content: str) -> list[_Row]:
    """The reading that finds a header, or else the one that gives the most rows of one width."""

    def merit(rows: list[_Row]) -> tuple[bool, int]:
        if (at := _header_at(rows)) is not None:
            return True, len(rows[at][1])
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        return False, max(widths.values(), default=0)

    content = re.sub(r"\Asep=.\n", "\n", content)
    # Quotes in tab-separated text are often just quotes, so that form gets a second chance.
    dialects = [("\t", True), ("\t", False), (",", True), (";", True), ("|", True)]
    readings = []
    for delimiter, quoted in dialects:
        with suppress(csv.Error):
            readings.append(_parse(content, delimiter, quoted))
    best = max(readings, key=merit, default=[])
    if all(len(cells) == 1 for _, cells in best) and path.suffix.lower() == ".csv":
        try:
            return _parse(content, ",", quoted=True)
        except csv.Error as error:
            raise ServeTuneError(
                f"{path} is not valid CSV ({error}). Close each quote and double those inside a "
                "text, or put one text on each line of a .txt file."
            ) from None
    return best


def _column(cells: list[str], names: tuple[str, ...]) -> int | None:
    words = [re.sub(r"[\W_]+", " ", cell.lower()).split() for cell in cells]
    for name in names:
        for at, cell in enumerate(words):
            if 0 < len(cell) <= 2 and cell[-1] in (name, f"{name}s"):
                return at
    return None


def _header_at(rows: list[_Row]) -> int | None:
    """The header may stand below a title, but not below data."""
    width = Counter(sum(map(bool, cells)) for _, cells in rows).most_common(1)[0][0] if rows else 0
    for at, (_, cells) in enumerate(rows[:10]):
        if sum(map(bool, cells)) >= width:
            return at if _column(cells, _TEXT_NAMES) is not None else None
    return None


def _from_table(path: Path, rows: list[_Row]) -> Texts:
    if not rows:
        return Texts(())
    at = _header_at(rows)
    if at is not None:
        header = rows[at][1]
        rows = [row for row in rows[at + 1 :] if row[1] != header]
        width = len(header)
    else:
        width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
        rows = list(dropwhile(lambda row: not any(row[1][1:]), rows)) or rows  # Titles.
    for line, cells in rows:
        if any(cells[width:]):
            raise ServeTuneError(
                f"{path}, line {line}: {len(cells)} columns, but the table has {width}. Put "
                "quotes around a text that holds the separator, or use a .txt file, a text a line."
            )
    table = [cells + [""] * (width - len(cells)) for _, cells in rows]

    if at is not None:
        text, label = _column(header, _TEXT_NAMES) or 0, _column(header, _LABEL_NAMES)
    else:
        filled = [column for column in range(width) if any(cells[column] for cells in table)]
        text = max(filled, key=lambda column: sum(len(cells[column]) for cells in table))
        label = sum(filled) - text if len(filled) == 2 else None
    table = [cells for cells in table if cells[text]]
    labels = None if label is None else tuple(cells[label] for cells in table)
    return Texts(tuple(cells[text] for cells in table), labels)
