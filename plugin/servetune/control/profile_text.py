"""Profiles as they are given on the command line: inline, as JSON, or in a JSON file."""

from __future__ import annotations

import os
import re
from pathlib import Path

from servetune.errors import ServeTuneError, one_line
from servetune.strict_json import read_json
from servetune.traffic.profile import Profile

_SHAPE = r"\d+(?:\s*[x\u00d7*]\s*\d+)*"
_RANGE = re.compile(rf"(.+?)\s*[:=]\s*({_SHAPE})\s*:\s*({_SHAPE})\s*:\s*({_SHAPE})", re.IGNORECASE)


def parse_profiles(text: str) -> list[Profile]:
    """The profiles in one `--profile` value.

    `ids:1x8:1x32:8x128,mask:1x8:1x32:8x128` is one. JSON holds one, or a list of them.
    """
    if text.lstrip().startswith(("{", "[")):
        return _from_json("--profile", text)
    if os.path.exists(text) or ":" not in text:
        try:
            return _from_json(text, Path(text).read_bytes())
        except OSError as error:
            raise ServeTuneError(
                f"--profile {text} cannot be read ({one_line(error)}). "
                "Give a JSON file, or NAME:MIN:OPT:MAX as in input_ids:1x8:1x32:8x128."
            ) from None
    profile = Profile()
    for item in filter(None, map(str.strip, re.split(r"[,;]", text))):
        match = _RANGE.fullmatch(item)
        if not match:
            raise ServeTuneError(
                f"--profile has {item!r} but each input should be NAME:MIN:OPT:MAX. "
                "Write it as in input_ids:1x8:1x32:8x128, with commas between inputs."
            )
        name = match[1].strip("'\"")
        if name in profile:
            raise ServeTuneError(
                f"--profile gives {name!r} twice. Repeat --profile for a second profile."
            )
        shapes = ([int(size) for size in re.findall(r"\d+", shape)] for shape in match.groups()[1:])
        profile = profile.add(name, *shapes)
    return [profile]


def _from_json(subject: str, text: str | bytes) -> list[Profile]:
    try:
        data = read_json(text, repeats=False)
    except ValueError as error:
        raise ServeTuneError(f"{subject} is not JSON: {error}. Mend that place.") from None
    if not data:
        raise ServeTuneError(f"{subject} holds no profile. Add one, or leave --profile out.")
    try:
        return [Profile.from_dict(item) for item in (data if isinstance(data, list) else [data])]
    except ServeTuneError as error:
        raise ServeTuneError(f"{subject}: {error}") from None
