"""The text of a file that a user has saved."""

from __future__ import annotations

import json
import re
from pathlib import Path

from servetune.errors import ServeTuneError


def read_text(path: Path, remedy: str) -> str:
    """With every line ending as a line feed. Raises OSError, or ServeTuneError with the remedy."""
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ServeTuneError(f"{path}, line {line}, is not UTF-8. {remedy}") from None
    if "\0" in text:
        raise ServeTuneError(f"{path} is not text. {remedy}")
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")
