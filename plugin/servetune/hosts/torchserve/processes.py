"""A family of processes that does not outlive the process that started it."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

# The leader runs a module, and kills its own group once the owner's end of its stdin closes.
# That covers an owner that dies with no chance to clean up.
_LEADER = """
import os, runpy, signal, sys, threading
def watch():
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
threading.Thread(target=watch, daemon=True).start()
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
_MARK = "SERVETUNE_PROCESS_FAMILY"


def exit_on_signals() -> None:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, unless they have a handler."""

    def leave(number: int, _: FrameType | None) -> None:
        raise SystemExit(128 + number)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, leave)


class Family:
    """`python -m MODULE` in a session of its own, and every process that descends from it."""

    def __init__(
        self, module: str, arguments: Sequence[str], *, cwd: Path, env: Mapping[str, str], log: Path
    ) -> None:
        self._mark = uuid.uuid4().hex
        with log.open("ab") as output:
            self.leader = subprocess.Popen(
                [sys.executable, "-c", _LEADER, module, *arguments],
                cwd=cwd,
                env={**env, _MARK: self._mark},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def members(self) -> list[psutil.Process]:
        """The living ones. An inherited variable finds orphans in other sessions too."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                ours = os.getsid(process.pid) == self.leader.pid and self.leader.returncode is None
                ours = ours or process.environ().get(_MARK) == self._mark
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def end(self, grace: float) -> list[int]:
        """Terminate the leader's children, wait, and kill what is left. Returns the pids killed."""
        killed: set[int] = set()
        try:
            if self.leader.poll() is None:
                with suppress(psutil.Error):
                    leader = psutil.Process(self.leader.pid)
                    for process in leader.children() or [leader]:
                        process.terminate()
            deadline = time.monotonic() + grace
            while self.members() and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:  # A second Ctrl-C only shortens the wait.
            deadline = time.monotonic() + 30
            while (left := self.members()) and time.monotonic() < deadline:
                for process in left:
                    killed.add(process.pid)
                    with suppress(psutil.Error):
                        process.kill()
                time.sleep(0.02)
            self.leader.communicate()
        return sorted(killed)
