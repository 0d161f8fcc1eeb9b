"""A builder whose handler waits, in `initialize`, for a lock that the worker holds."""

import subprocess
import sys
import time

from filelock import FileLock, Timeout

WAITS = """
from filelock import FileLock

class Handler:
    def initialize(self, context):
        FileLock({lock!r}).acquire()

    def handle(self, data, context):
        return data
"""


def is_free(lock):
    try:
        with FileLock(lock, timeout=0):
            return True
    except Timeout:
        return False


def test_it_lets_other_builders_go_first_and_says_what_to_change(rig, tmp_path):
    worker = rig("Text", process=True, config={"startupTimeout": 5})
    worker.handler_file.write_text(WAITS.format(lock=str(tmp_path / "model.lock")))
    with FileLock(tmp_path / "model.lock"):
        worker.send()
        status = worker.until(lambda status: "stalled" in status["why"], 90)
        assert status["builder"] and "rig_handler.py, line 6" in status["why"]
        (device,) = worker.tuner.model.store.scratch("devices").glob("*.lock")
        assert is_free(device)

        reason = worker.until(lambda status: status["builds"], 60)["builds"][0]["reason"]
    assert "rig_handler.py, line 6" in reason and "SERVETUNE_BUILDER" in reason


WAKES = """
import pathlib, sys, time
from servetune.tuning.job import device_lock
from servetune.tuning.job.limits import Deadline

device_lock._IDLE_PATIENCE, device_lock._POLL = 0.5, 0.05
folder = pathlib.Path(sys.argv[1])
mine = device_lock.DeviceLock(folder / "device.lock", lambda stage: print(stage, flush=True))
mine.take()
with mine.initializing(folder, 60, Deadline(60), print):
    input()
    weights = []
    for _ in range(30):
        weights.append(b"w" * 2**21)
        time.sleep(0.02)
    (folder / "loaded").touch()
"""


def test_once_it_wakes_it_loads_no_further_until_its_turn_comes_again(tmp_path):
    command = [sys.executable, "-c", WAKES, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as builder:
        assert "stalled" in [builder.stdout.readline() for _ in range(2)][-1]
        with FileLock(tmp_path / "device.lock", timeout=5):
            print(file=builder.stdin, flush=True)
            assert "waiting for another" in builder.stdout.readline()
            time.sleep(1)
            assert not (tmp_path / "loaded").exists()
        builder.communicate(timeout=30)
    assert builder.returncode == 0 and (tmp_path / "loaded").exists()
