"""scripts/setup on machines that this one is not: stand-ins for pip, Java and the GPU driver."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ("bash", "sh", "cat", "cksum", "dirname", "grep", "sort", "tail")
PIP = """
[ "$1" != -c ] || { echo "${TORCH_CUDA:-None}"; exit; }
shift 3
case "$*" in
  "index versions"*--index-url*) [ -n "$CPU_INDEX_HAS" ] && echo "$CPU_INDEX_HAS";;
  "index versions"*) echo "Available versions: 2.16.0, $PIP_HAS";;
  show*) exit 1;;
  install*) echo "$*" >>installed; [ "$*" != "install --editable .[$UNAVAILABLE,modelopt]" ];;
esac
"""


class Machine:
    """A copy of the script, with nothing on PATH that could install anything."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        shutil.copy(ROOT / "pyproject.toml", folder)
        self.program(".venv/bin/python", PIP)
        self.program("bin/java", "echo 'openjdk version \"17.0.1\"' >&2")
        self.program("bin/javac", "echo javac 17.0.1")
        self.program("bin/uname", '[ "$1" = -s ] && echo Linux || echo x86_64')
        self.program("bin/id", "echo 1000")
        for tool in TOOLS:
            (folder / "bin" / tool).symlink_to(shutil.which(tool))

    def program(self, name: str, body: str) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def run(self, goal: str, **env: str) -> subprocess.CompletedProcess:
        env["PATH"] = str(self.folder / "bin")
        command = [self.folder / "scripts/setup", goal]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    def installs(self, goal: str, **env: str) -> list[str]:
        (self.folder / "installed").write_text("")
        done = self.run(goal, **env)
        assert done.returncode == 0, done.stderr
        return (self.folder / "installed").read_text().splitlines()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_cpu_torch_that_pip_offers_comes_first_and_a_second_run_installs_nothing(machine):
    assert machine.installs("test", PIP_HAS="2.13.0+cpu, 2.9.1+cpu") == [
        "install torch==2.13.0+cpu",
        "install --editable .[dev,tensorrt-rtx,modelopt] tensorrt-rtx>=1.7,<1.8",
    ]
    assert machine.installs("test") == machine.installs("demo") == []


def test_pytorchs_index_is_next_if_pips_cpu_torch_is_too_old(machine):
    torch, project = machine.installs("demo", PIP_HAS="2.9.1+cpu", CPU_INDEX_HAS="2.16.0+cpu")
    assert torch.endswith("download.pytorch.org/whl/cpu torch==2.16.0+cpu")
    assert project == "install --editable .[demo]"


def test_with_no_cpu_torch_on_offer_the_default_is_taken(machine):
    assert machine.installs("demo") == ["install --editable .[demo]"]


@pytest.mark.parametrize(("unavailable", "last"), [("", "tensorrt"), ("tensorrt", "tensorrt-rtx")])
def test_a_gpu_gets_tensorrt_and_no_cpu_torch(machine, unavailable, last):
    machine.program("bin/nvidia-smi", "echo 'GPU 0: A card'")
    installs = machine.installs("demo", PIP_HAS="2.13.0+cpu", UNAVAILABLE=unavailable)
    assert "cpu" not in "".join(installs)
    assert f".[{last},modelopt]" in installs[-1]


@pytest.mark.parametrize(
    ("env", "last"),
    [
        ({"TORCH_CUDA": "12.8"}, "tensorrt-cu12"),
        ({"TORCH_CUDA": "13.0"}, "tensorrt-cu13"),
        ({"TORCH_CUDA": "12.8", "TENSORRT": "tensorrt-rtx"}, "tensorrt-rtx-cu12"),
        ({"TORCH_CUDA": "12.8", "TENSORRT": "tensorrt-cu13"}, "tensorrt-cu13"),
    ],
)
def test_a_gpu_gets_the_builds_for_torchs_cuda(machine, env, last):
    machine.program("bin/nvidia-smi", "echo 'GPU 0: A card'")
    rtx = f"tensorrt-rtx-cu{env['TORCH_CUDA'][:2]}"
    installs = [
        line.removeprefix("install --editable ") for line in machine.installs("test", **env)
    ]
    assert installs == [".[dev]", f".[{rtx},modelopt] {rtx}==1.4.0.76", f".[{last},modelopt]"]


@pytest.mark.parametrize("user", ["0", "1000"])
def test_an_old_java_is_replaced_by_root_and_others_get_the_command(machine, user):
    machine.program("bin/java", "echo 'java version \"1.8.0\"'")
    machine.program("bin/id", f"echo {user}")
    machine.program("bin/apt-get", "printf '#!/bin/sh\\necho javac 17\\n' >bin/java")
    done = machine.run("demo")
    assert (done.returncode == 0) == (user == "0")
    assert ("Run: sudo sh -c 'apt-get update && " in done.stderr) == (user != "0")
