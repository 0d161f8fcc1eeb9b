"""Starts the builder as a process of its own, and sees that it ends."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from servetune.errors import one_line
from servetune.machine import BUILDER_NICENESS
from servetune.policy import Job, back_off
from servetune.serving.faults import log
from servetune.versions import in_own_group

_LOG_BYTES = 4 * 2**20
_FEEDER_PATIENCE = 1.0


class Launcher:
    """Call it from a thread that lives as long as the worker: the builder dies with that thread."""

    def __init__(self, handover: Callable[[IO[bytes]], None] | None = None) -> None:
        self._handover = handover
        self._feeder: threading.Thread | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._crashes = self._rebuilds = 0
        self._not_before = 0.0
        self._log = Path()
        self.problem: str | None = None

    def busy(self, rebuilds: int = 0) -> bool:
        """Whether a builder of this worker's runs, or one has crashed too recently.

        `rebuilds` counts the operator's orders. A new one ends the pause after a crash.
        """
        process = self._process
        if process is not None:
            if process.poll() is None:
                return True
            self._process = None
            # A killed builder may leave a compiler or a candidate's process behind.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            self._crashes = self._crashes + 1 if process.returncode else 0
            self.problem = None
            if process.returncode:
                self._not_before = time.monotonic() + back_off(2, self._crashes, 3600)
                self.problem = (
                    f"The builder ended with status {process.returncode} and will be started "
                    f"again. Its log is {self._log}"
                )
        if rebuilds > self._rebuilds:
            self._rebuilds, self._not_before = rebuilds, 0.0
        return time.monotonic() < self._not_before

    def start(self, job: Job, log: Path) -> None:
        """By exec, with none of the worker's sockets or streams."""
        self._log, self._not_before = log, time.monotonic() + 1
        program = "dispatch" if job.settings.builder else "builder"
        too_long = log.exists() and log.stat().st_size > _LOG_BYTES
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if too_long else 0)
        with open(os.open(log, flags, 0o600), "ab") as output:
            self._process = subprocess.Popen(
                # A group, not a session: the scheduler ignores niceness between sessions.
                **in_own_group([sys.executable, "-u", "-m", f"servetune.tuning.{program}"]),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                env=job.environment(),
            )
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, BUILDER_NICENESS)
        # The builder reads the handover only when its turn on the device has come.
        self._feeder = threading.Thread(
            target=self._feed, args=(job, self._process.stdin), name="servetune-feed", daemon=True
        )
        self._feeder.start()

    def _feed(self, job: Job, pipe: IO[bytes]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})  # a program may die of it
        try:
            with contextlib.suppress(BrokenPipeError), pipe:
                pipe.write(f"{job.model_dump_json()}\n".encode())
                pipe.flush()
                if self._handover:
                    self._handover(pipe)
        except Exception as error:  # noqa: BLE001 - the builder finds its input cut short
            log.warning("servetune: copying the module failed: %s", one_line(error))

    def stop(self) -> None:
        """End the builder and its children. That counts as no crash."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self.busy()
        if self._feeder:
            self._feeder.join(_FEEDER_PATIENCE)
        self._crashes, self._not_before, self.problem = 0, 0.0, None
