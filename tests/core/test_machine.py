"""The limits of control groups, read from folders laid out as the kernel's."""

import subprocess
import sys

import pytest

from servetune import machine
from servetune.versions import in_own_group

MB = 10**6


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    return lay_out


V1_CPU = {"cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/unseen", {"cpu/cpu.cfs_quota_us": 400000, **V1_CPU}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, **V1_CPU}, 64),
        ("", {}, 64),
    ],
)
def test_cores_are_counted_within_the_quota(cgroups, membership, files, cores):
    cgroups(membership, files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "names", "stat"),
    [
        ("0::/pod/app", ("pod/memory.max", "pod/memory.current"), "inactive_file"),
        (
            "4:memory:/pod/app",
            ("memory/pod/memory.limit_in_bytes", "memory/pod/memory.usage_in_bytes"),
            "total_inactive_file",
        ),
    ],
)
def test_memory_is_free_within_the_limit_of_any_group_above(cgroups, membership, names, stat):
    stats = names[0].rpartition("/")[0] + "/memory.stat"
    cgroups(membership, {names[0]: 100 * MB, names[1]: 90 * MB, stats: f"{stat} {20 * MB}"})
    assert machine.free_memory() == 30 * MB


BUILDER = """
import pathlib, sys, time
from servetune import machine
from servetune.tuning.job.limits import enforce

machine._CGROUPS = folder = pathlib.Path(sys.argv[1])
machine._MEMBERSHIP = folder / "membership"
enforce(60, 10**12, lambda reason, _: (print(reason, flush=True), time.sleep(int(sys.argv[2]))))
time.sleep(0.2)
print("building", flush=True)
time.sleep(10)
"""


@pytest.mark.parametrize(("used", "slow_store"), [(920, 0), (990, 60)])
def test_a_builder_stops_itself_when_workers_fill_the_container(
    cgroups, tmp_path, used, slow_store
):
    cgroups("0::/", {"memory.max": 1000 * MB, "memory.current": 500 * MB, "memory.stat": "anon 1"})
    command = [sys.executable, "-c", BUILDER, tmp_path, str(slow_store)]
    with subprocess.Popen(**in_own_group(command), stdout=subprocess.PIPE, text=True) as builder:
        assert builder.stdout.readline() == "building\n"
        cgroups("0::/", {"memory.current": used * MB})
        assert f"only {1000 - used} MB of its 1000 MB" in builder.stdout.read()
    assert builder.returncode == -9


@pytest.mark.parametrize(
    ("limits", "setting"), [("0.1, 10**12", "build_timeout"), ("60, 10**6", "build_memory")]
)
def test_a_builder_stops_at_the_limits_of_its_own_settings(limits, setting):
    code = (
        f"import time, servetune.tuning.job.limits as p; p.enforce({limits}, print); time.sleep(10)"
    )
    command = [sys.executable, "-u", "-c", code]
    ended = subprocess.run(**in_own_group(command), stdout=subprocess.PIPE, text=True, check=False)
    assert (ended.returncode, ended.stdout.split()[-1]) == (-9, setting)
