"""Whether OpenVINO is there, and sees the CPU."""

from __future__ import annotations

import platform
from collections.abc import Iterator

from servetune.backends.finding import REINSTALL, Finding
from servetune.backends.openvino import library
from servetune.errors import Untunable

SUBJECT, REMEDY = "OpenVINO", f"{REINSTALL}: openvino."


def check() -> Iterator[Finding]:
    try:
        release = library.release()
    except Untunable:
        if platform.machine() == "x86_64":
            found = "not installed; it is often faster where INT8 activations fail the gate"
            yield Finding(SUBJECT, "warning", found, library.INSTALL)
    else:
        cpu = library.core().get_property("CPU", "FULL_DEVICE_NAME").strip()
        yield Finding(SUBJECT, "ok", f"{release} on {cpu}")
