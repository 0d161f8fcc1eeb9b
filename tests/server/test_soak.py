import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.server
def test_the_short_soak(tmp_path):
    command = [sys.executable, "-m", "benchmarks.soak", "--short", "--keep", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "All answers together: pass" in done.stdout, (
        done.stdout + done.stderr
    )
