"""Compiling the Java side against the installed TorchServe."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.java import find_java, java_remedy

JAR = "servetune-endpoint.jar"
_SOURCE = Path(__file__).with_name("ServeTuneEndpoint.java")
_SERVICE = "META-INF/services/org.pytorch.serve.servingsdk.ModelServerEndpoint"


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
