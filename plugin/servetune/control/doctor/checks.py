"""All the checks, in the order in which they are shown."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from servetune import backends
from servetune.backends.finding import Finding
from servetune.control.doctor import runtimes
from servetune.errors import ServeTuneError, Unreachable
from servetune.hosts.torchserve import rehearsal
from servetune.hosts.torchserve.java import find_java, frontend_jar, java_remedy
from servetune.settings import Settings
from servetune.store.s3 import PROBE
from servetune.store.store import Store
from servetune.versions import python_module

_TIMEOUT = 300


def run_checks(archive: Path | None = None) -> Iterator[Finding]:
    yield from check_java()
    yield (torchserve := check_torchserve())
    yield from check_runtimes()
    if torchserve.level != "fault":
        yield from check_in_child(rehearsal, str(archive.absolute()) if archive else "")
    try:
        store = Store()
    except ServeTuneError as error:
        yield Finding("Store", "fault", str(error), "Correct SERVETUNE_HOME.")
    else:
        yield check_store(store) if isinstance(store.home, Path) else check_bucket(store)


def check_java() -> Iterator[Finding]:
    try:
        java = find_java()
        said = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=_TIMEOUT)
    except (ServeTuneError, OSError, subprocess.TimeoutExpired) as error:
        found, _, remedy = str(error).partition(". ")
        yield Finding("Java", "fault", found, remedy or java_remedy())
        return
    version = re.search(r'version "((\d+)[^"]*)"', said.stderr + said.stdout)
    if not version:
        yield Finding("Java", "fault", f"{java} does not start", java_remedy())
    elif int(version[2]) < 17:
        yield Finding("Java", "fault", f"{java} is release {version[1]}", java_remedy())
    else:
        yield Finding("Java", "ok", f"release {version[1]}, {java}")
    try:
        yield Finding("Java compiler", "ok", find_java("javac"))
    except ServeTuneError:
        found = "there is no javac, which only `servetune endpoint` needs"
        yield Finding("Java compiler", "warning", found, java_remedy())


def check_torchserve() -> Finding:
    remedy = "Run: pip install torchserve==0.12.0"
    try:
        frontend_jar()
        version = importlib.metadata.version("torchserve")
    except (ServeTuneError, importlib.metadata.PackageNotFoundError):
        return Finding("TorchServe", "fault", f"not installed for {sys.executable}", remedy)
    if not version.startswith("0.12."):
        return Finding("TorchServe", "warning", f"release {version} is not tested", remedy)
    return Finding("TorchServe", "ok", f"release {version}")


def check_runtimes() -> Iterator[Finding]:
    """PyTorch, and then each backend that has a `doctor.py` and a device to run on."""
    yield from (found := list(check_in_child(runtimes)))
    has_gpu = any((f.subject, f.level) == ("GPU", "ok") and f != runtimes.NO_GPU for f in found)
    for name, device in backends.DEVICES.items():
        doctor = f"{backends.__name__}.{name}.doctor"
        if (device == "cpu" or has_gpu) and importlib.util.find_spec(doctor):
            yield from check_in_child(importlib.import_module(doctor))


def check_in_child(module: ModuleType, *arguments: str) -> Iterator[Finding]:
    command = [*python_module(runtimes.__name__), module.__name__, *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        yield Finding(module.SUBJECT, "fault", f"its check took over {_TIMEOUT} s", module.REMEDY)
        return
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"subject"')]
    yield from (Finding(**json.loads(line)) for line in lines)
    if done.returncode:
        said = done.stderr.strip().splitlines()[-1:] or [f"its check ended with {done.returncode}"]
        yield Finding(module.SUBJECT, "fault", said[0][:300], module.REMEDY)


def check_bucket(store: Store) -> Finding:
    """Writes one small object, to see that writes are allowed and their conditions honoured."""
    try:
        models = store.models()
        store.documents.blobs.swap(PROBE, b"probe", b"probe")
    except ServeTuneError as error:
        found, _, remedy = str(error).partition(". ")
        return Finding("Store", "fault", found, remedy)
    except OSError as error:
        return Finding("Store", "fault", str(error), Unreachable.REMEDY)
    return Finding("Store", "ok", f"{store.home}, {len(models)} model{'s' * (len(models) != 1)}")


def check_store(store: Store) -> Finding:
    """Leaves the store as it is, and does not make it."""
    home, elsewhere = Path(store.home), "point SERVETUNE_HOME at another folder."
    try:
        nearest: Path = next(path for path in (home, *home.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"x")
        models = store.models()
        free = shutil.disk_usage(nearest).free
    except ServeTuneError as error:
        found, _, remedy = str(error).partition(". ")
        return Finding("Store", "fault", f"{home}: {found}", remedy)
    except OSError as error:
        found = f"{home} cannot be used: {error.strerror}"
        return Finding("Store", "fault", found, f"Make it a writable folder, or {elsewhere}")

    found = f"{home}, {len(models)} model{'s' * (len(models) != 1)}, {free / 1e9:.1f} GB free"
    if free < (budget := Settings().disk_budget):
        remedy = f"Lower disk_budget from {budget / 1e9:.0f}GB, free some space, or {elsewhere}"
        return Finding("Store", "warning", found, remedy)
    if nearest == home and home.stat().st_mode & stat.S_IWOTH:
        found += "; any user can write there, and so replace an engine"
        return Finding("Store", "warning", found, "Make it private with chmod 700.")
    return Finding("Store", "ok", found)
