"""Finding Java by the rule of TorchServe's own launcher, and compiling the endpoint with it."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

from servetune.errors import ServeTuneError

JAR = "servetune-endpoint.jar"
_SOURCE = Path(__file__).with_name("ServeTuneEndpoint.java")
_SERVICE = "META-INF/services/org.pytorch.serve.servingsdk.ModelServerEndpoint"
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


def frontend_jar() -> Path:
    """The jar of the TorchServe that this interpreter would run."""
    spec = importlib.util.find_spec("ts")
    jar = Path(spec.origin).parent / "frontend/model-server.jar" if spec and spec.origin else None
    if jar is None or not jar.is_file():
        raise ServeTuneError(
            f"TorchServe is not installed for {sys.executable}. Run: pip install torchserve==0.12.0"
        )
    return jar


def build_jar(folder: Path, python: str = sys.executable) -> Path:
    """Put the endpoint into `folder`. It will run `python`, in the server's environment."""
    command = [find_java("javac"), "--release", "17", "-proc:none", "-cp", str(frontend_jar())]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".servetune-", dir=folder.absolute()) as scratch:
            done = subprocess.run(
                [*command, "-d", scratch, str(_SOURCE)], capture_output=True, text=True
            )
            if done.returncode:
                said = " ".join(done.stderr.split())[:300]
                raise ServeTuneError(
                    f"javac could not compile the endpoint: {said}. {java_remedy()}"
                )
            with zipfile.ZipFile(Path(scratch, JAR), "w") as jar:
                for compiled in Path(scratch).rglob("*.class"):
                    jar.write(compiled, compiled.relative_to(scratch))
                jar.writestr(_SERVICE, "servetune.ServeTuneEndpoint\n")
                jar.writestr("servetune/python", python)
            return Path(scratch, JAR).replace(folder / JAR)
    except OSError as error:
        raise ServeTuneError(
            f"{folder / JAR} could not be written: {error.strerror}. Name a writable folder."
        ) from None
