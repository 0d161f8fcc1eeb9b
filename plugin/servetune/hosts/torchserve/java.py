"""Finding Java, by the rule that TorchServe's own launcher follows."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping

from servetune.errors import ServeTuneError

_INSTALLERS = {
    "apt-get": "sudo apt-get install default-jdk-headless",
    "dnf": "sudo dnf install java-21-openjdk-devel",
    "pacman": "sudo pacman -S jdk17-openjdk",
    "brew": "brew install --cask temurin@17",
    "conda": "conda install -c conda-forge openjdk=17",
}


def java_remedy() -> str:
    """How to get a JDK on this machine, as a sentence."""
    command = next((line for tool, line in _INSTALLERS.items() if shutil.which(tool)), None)
    return f"Install a JDK, release 17 or later{f': {command}' if command else '.'}"


def find_java(program: str = "java", env: Mapping[str, str] = os.environ) -> str:
    """The path of a JDK program: under JAVA_HOME if that is set, else on PATH."""
    if home := env.get("JAVA_HOME"):
        if found := shutil.which(program, path=os.path.join(home, "bin")):
            return found
        raise ServeTuneError(
            f"JAVA_HOME is {home}, which has no bin/{program}. Point it at a JDK, or unset it."
        )
    if found := shutil.which(program, path=env.get("PATH")):
        return found
    raise ServeTuneError(f"{program} is not on PATH and JAVA_HOME is not set. {java_remedy()}")
