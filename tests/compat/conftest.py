import shutil
import subprocess
from pathlib import Path

import pytest

from compat.releases import HERE, RELEASED, Release


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    """The released commit, unpacked."""
    if not shutil.which("git"):
        pytest.skip(f"needs git, to unpack commit {RELEASED}")
    git = ["git", "-C", HERE.parents[1]]
    if subprocess.run([*git, "cat-file", "-e", RELEASED], capture_output=True).returncode:
        pytest.skip(f"needs commit {RELEASED}. In a shallow clone, run: git fetch --unshallow")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run([*git, "archive", "-o", folder / "all.tar", RELEASED], check=True)
    subprocess.run(["tar", "-xf", "all.tar"], cwd=folder, check=True)
    release = Release(folder / "plugin")
    assert Path(release.value("servetune", "__file__")).is_relative_to(folder)
    return release
