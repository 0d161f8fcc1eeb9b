"""The result of one check of `servetune doctor`.

A backend's checks are `check()` in its `doctor.py`, which yields these in a child process where
there is a device for it. That file imports cheaply. Its SUBJECT and REMEDY are those of a crash.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

REINSTALL = "Install these packages again, or mend the one that is named"


class Finding(NamedTuple):
    """A `fault` stops serving or tuning. A `warning` costs speed or an optional feature."""

    subject: str
    level: Literal["ok", "warning", "fault"]
    found: str
    remedy: str = ""
