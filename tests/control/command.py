"""The `servetune` command in a process of its own."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil


def start(folder, *arguments):
    """The process, and a function that lists what is left of it and its descendants."""
    mark = uuid.uuid4().hex
    env = {"UNDER_TEST": mark, "OMP_NUM_THREADS": "1", "COLUMNS": "80", "TMPDIR": str(folder)}
    env["SERVETUNE_HOME"] = str(folder / "users own store")
    process = subprocess.Popen(
        [sys.executable, "-m", "servetune", *arguments],
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored, and the tests may be one.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def left():
        found = []
        for each in psutil.process_iter():
            with suppress(psutil.Error):
                found += [each] * (each.environ().get("UNDER_TEST") == mark)
        return found

    return process, left
