"""What is done to the server. Each trial leaves it tuned, and returns what it saw."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.soak.load import CLIENTS
from benchmarks.soak.site import WORKERS, Broken, Site, require
from servetune.control import operations
from servetune.versions import zip_equal

STAGES = ("loading", "studying", "checking", "exporting", "fitting", "building", "racing", "gating")
WITHDRAWN_WITHIN = 40  # requests, divided by shadow_share


def first_engine(site: Site) -> str:
    engine = site.tuned()
    builds = len(site.status()["builds"])
    site.traffic(700)
    require(len(site.status()["builds"]) == builds == 1, "steady traffic caused a second build")
    return f"engine {engine} from one build, and no second one on steady traffic"


def swaps(site: Site, count: int) -> str:
    engine = site.tuned()

    def swap() -> None:
        operations.reload("soak", site.home)
        operations.rollback("soak", site.home)
        operations.pin("soak", engine, site.home)

    def held() -> tuple[int, int]:
        """The least of a few looks: a sample's file may be open at any one of them."""
        workers, looks = site.workers(), []
        for _ in range(5):
            looks.append([sum(w.memory_info().rss for w in workers)])
            looks[-1].append(sum(worker.num_fds() for worker in workers))
            time.sleep(0.1)
        memory, files = map(min, zip_equal(*looks))
        return memory, files

    for _ in range(3):
        swap()
    before = held()
    for _ in range(count):
        swap()
    after = held()
    operations.unpin("soak", site.home)
    operations.rebuild("soak", site.home, wait=True)
    found = (
        f"{before[0] / 1e6:.0f} to {after[0] / 1e6:.0f} MB, {before[1]} to {after[1]} open files"
    )
    require(after[0] <= 1.03 * before[0] and after[1] <= before[1], f"workers grew: {found}")
    return f"{count} each of reload, rollback and pin: {found}"


def new_shapes(site: Site) -> str:
    old = site.tuned()
    site.load.lengths = (120, 124)
    require(site.traffic(80) == {"original"}, "the old engine took shapes outside its profiles")
    new = site.tuned(other_than=old)
    return f"{old} turned them away; {new} serves them at {site.status()['engine']['speedup']}x"


def new_values(site: Site) -> str:
    old, load = site.tuned(), site.load
    load.loudness, answered = 0.004, load.engines[old]
    site.until("the withdrawal", lambda: old not in load.latest)
    wrong, limit = load.engines[old] - answered, WITHDRAWN_WITHIN / site.shadow_share
    require(wrong <= limit, f"the broken engine answered {wrong} requests, past {limit:g}")
    require("shadow checks found" in str(site.status()["events"]), "no shadow check withdrew it")
    new = site.tuned(other_than=old)
    require(site.status()["engine"]["precision"] == "int8", "the new engine is not INT8")
    return f"{old} withdrawn after {wrong} requests (limit {limit:g}); {new} recalibrated"


def _builder_at(site: Site, stage: str) -> psutil.Process | None:
    """Order a build, and stop its builder in a stage. None if that stage went by unseen."""
    target, deadline = site.target, time.monotonic() + 300
    operations.rebuild("soak", site.home)
    lease = None
    while time.monotonic() < deadline:
        before, lease = lease, target.builder()
        if lease and lease.trigger == "operator" and lease.stage.startswith(stage):
            builder = psutil.Process(lease.process.pid)
            builder.suspend()
            if (held := target.builder()) and held.stage == lease.stage:
                return builder
            builder.resume()
        if before and before.trigger == "operator" and not lease:
            return None
        slow = not lease or lease.stage.startswith(("loading", "building"))
        time.sleep(0.02 if slow else 0.002)
    raise Broken(f"no builder reached the stage {stage}")


def _catch_builder(site: Site, stage: str) -> psutil.Process:
    builder = next(filter(None, (_builder_at(site, stage) for _ in range(5))), None)
    require(builder, f"the stage {stage} went by unseen five times")
    return builder


def _gone(processes: Sequence[psutil.Process]) -> bool:
    def running(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return not any(map(running, processes))


def killed_builders(site: Site, stages: Sequence[str]) -> str:
    engine = site.tuned()
    for stage in stages:
        builder = _catch_builder(site, stage)
        family = [builder, *builder.children(recursive=True)]
        builder.send_signal(signal.SIGKILL)
        site.until("the end of its children", lambda family=family: _gone(family), 20)
        require(engine in site.traffic(60), f"a kill while {stage} changed what serves")
    operations.rebuild("soak", site.home, wait=True)
    return f"while {', '.join(stages)}: {engine} went on serving"


def killed_worker(site: Site) -> str:
    site.tuned()
    builder = _catch_builder(site, "exporting")
    builder.resume()
    failed = len(site.load.failures)
    builder.parent().send_signal(signal.SIGKILL)
    site.until("the end of its builder", lambda: _gone([builder]), 20)
    site.until("a new worker", lambda: len(site.status()["workers"]) == WORKERS)
    site.server.wait_ready("soak")
    site.tuned()
    site.lost = len(site.load.failures) - failed
    require(site.lost <= CLIENTS // WORKERS, f"{site.lost} requests failed, more than one batch")
    operations.rebuild("soak", site.home, wait=True)
    return f"mid-build: {site.lost} requests in flight were lost, and its builder ended with it"


def restart(site: Site, engine: str, builds: int) -> str:
    require(site.tuned() == engine, "another engine serves after the restart")
    site.traffic(200)
    require(site.builds() == builds, "the restart caused a build")
    return f"{engine} serves again with no build"


@contextlib.contextmanager
def _full(site: Site) -> Iterator[None]:
    """To the workers, a limit of no bytes to a file is a full disk."""
    limits = {worker: worker.rlimit(psutil.RLIMIT_FSIZE) for worker in site.workers()}
    for worker, (_, hard) in limits.items():
        worker.rlimit(psutil.RLIMIT_FSIZE, (0, hard))
    yield
    for worker, limit in limits.items():
        worker.rlimit(psutil.RLIMIT_FSIZE, limit)


@contextlib.contextmanager
def _read_only(site: Site) -> Iterator[None]:
    folders = [folder for folder, _, _ in os.walk(site.home)]
    for folder in folders:
        os.chmod(folder, 0o500)
    try:
        yield
    finally:
        for folder in folders:
            os.chmod(folder, 0o700)


def _contents(home: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in home.rglob("*") if path.is_file()}


@contextlib.contextmanager
def _newer(site: Site) -> Iterator[None]:
    marker = site.home / "format.json"
    known = marker.read_bytes()
    (draft := site.home / "draft").write_bytes(b'{"format": 99}\n')
    draft.replace(marker)  # as a newer release would: an empty marker is damage, and is repaired
    time.sleep(2)
    before = _contents(site.home)
    yield
    require(_contents(site.home) == before, "a store of a newer format was written to")
    marker.write_bytes(known)


def unusable_store(site: Site) -> str:
    engine = site.tuned()
    faults = ((_full, "too large"), (_read_only, "Permission denied"), (_newer, "format 99"))
    for fault, words in faults:
        with fault(site):
            site.until(f"a status with {words!r}", lambda w=words: w in site.described()["why"], 60)
            require(engine in site.traffic(), f"the engine stopped serving: {words}")
        site.until("recovery", lambda: not any(w["problem"] for w in site.status()["workers"]))
    return "full, read-only, and of a newer format: the engine served on, and the status said why"


def _kind(path: Path) -> str:
    """`samples`, `files/model.onnx`, `current.json` and so on."""
    if path.parent.parent.name == "workers" or path.parent.name in ("samples", "shapes", "scales"):
        return "workers" if path.parent.parent.name == "workers" else path.parent.name
    return f"files/{path.name}" if path.parent.parent.name == "files" else path.name


def truncated_files(site: Site) -> str:
    def files() -> list[Path]:
        found = [site.home / "format.json", *(site.home / "models").rglob("*")]
        return [path for path in found if path.is_file() and path.suffix != ".lock"]

    site.tuned()
    kinds = sorted({*map(_kind, files())}, key=lambda kind: (kind.startswith("files/"), kind))
    for kind in kinds:
        for path in files():
            with contextlib.suppress(FileNotFoundError):
                if _kind(path) == kind:
                    os.truncate(path, path.stat().st_size // 2)
        site.traffic(50)
    # Workers hold their engine in memory: only a reload meets its damaged file.
    site.target.change(lambda current: current.but(reloads=current.reloads + 1), repair=True)
    operations.rebuild("soak", site.home)
    builds = site.builds()
    site.until("a build", lambda: site.builds() > builds)
    site.tuned()
    operations.reload("soak", site.home)
    return f"{', '.join(kinds)}: tuned again"


def deleted_store(site: Site) -> str:
    engine = site.tuned()
    gone = site.home.rename(site.home.with_name("deleted"))
    shutil.rmtree(gone, ignore_errors=True)
    require(engine in site.traffic(), "the engine stopped serving")
    site.until("a new build", lambda: site.status()["builds"])
    return f"{engine} served on, and {site.tuned()} was built from new samples"
