"""Numbers, times, sizes and shares as people write them. One with two readings is refused."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field
from pydantic_core import PydanticCustomError

AMBIGUOUS = "ambiguous"
"""The type of pydantic's error for a number that has two readings."""
THOUSANDS = re.compile(r"\+?[1-9]\d{0,2}\.\d{3}(?!\d)")
"""A fraction in English, and thousands in much of Europe."""

_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}


class _Octal(str):
    """Digits after a zero, with no quotes: YAML 1.1 reads them in base 8, and YAML 1.2 in 10."""


def as_typed(text: str, number: object) -> object:
    """`number`, which YAML has made of `text`, or the text if it may have meant another."""
    if re.fullmatch(r"\+?0+[1-7][0-7]+", text.replace("_", "")):
        return _Octal(text)
    return text if ":" in text or THOUSANDS.fullmatch(text) else number


def _ambiguous(readings: str) -> PydanticCustomError:
    return PydanticCustomError(AMBIGUOUS, "{readings}", {"readings": readings})


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, _Octal):
        raise _ambiguous(
            f"YAML reads a leading zero as octal, which gives {int(value.replace('_', ''), 8)}. "
            "Leave the zero out"
        )
    if isinstance(value, str) and re.match(r"\s*[\d.]+,\d", value):
        raise _ambiguous(
            "a comma may mark thousands or a fraction. Write thousands as 1000, a fraction as 1.5"
        )
    if isinstance(value, str) and re.match(r"\s*\+?[\d_]+:\d", value):
        raise _ambiguous(
            "that may be hours and minutes, or minutes and seconds. "
            "Write one number, and a time with its unit, such as 90m or 90s"
        )
    return value


def _large(value: Any) -> Any:
    """For quantities that may well run into thousands."""
    if isinstance(value, str) and (match := THOUSANDS.match(value.strip())):
        if not match[0].endswith("000") and value.strip()[match.end() :].strip()[:1] in tuple(
            "GgTthd"
        ):
            return value  # nobody means thousands of gigabytes or hours
        fraction = f"{float(match[0]):g}" if match[0].endswith("0") else f"{match[0]}0"
        raise _ambiguous(
            "the point may mark thousands or a fraction. "
            f"Write the number as {match[0].replace('.', '')} or as {fraction}"
        )
    return _number(value)


def _seconds(value: Any) -> Any:
    if not isinstance(_large(value), str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", value.strip().lower())
    unit = match and (match[2] if match[2] in _SECONDS else match[2].removesuffix("s") or "s")
    if not match or unit not in _SECONDS or match[2] == "ms":
        raise ValueError("expected a time such as 90s, 10m, 2h or 7d")
    if match[2] == "m" and "M" in value:
        raise _ambiguous(
            f"M may mean minutes, months or millions. Write {match[1]}m for minutes, "
            "or days as in 30d"
        )
    return float(match[1]) * _SECONDS[unit]


def _bytes(value: Any) -> Any:
    # ByteSize reads the start of a text, and ignores the rest.
    if isinstance(_large(value), str) and not re.fullmatch(r"\s*\d*\.?\d+\s*[a-zA-Z]*\s*", value):
        raise ValueError("expected a size such as 500MB or 2GB")
    return value


def _share(value: Any) -> Any:
    if isinstance(_number(value), str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    return value


def rounded(value: float, digits: int = 3) -> str:
    """With no exponent for the times and rates that there are."""
    return f"{float(f'{value:.{digits}g}'):,.10g}"


Seconds = Annotated[float, BeforeValidator(_seconds), Field(ge=0)]
Share = Annotated[float, BeforeValidator(_share), Field(ge=0, le=1)]
Count = Annotated[int, BeforeValidator(_large), Field(ge=1)]
Amount = Annotated[float, BeforeValidator(_number), Field(ge=0)]
Bytes = Annotated[ByteSize, BeforeValidator(_bytes)]
Size = Annotated[Bytes, Field(ge=1024)]
