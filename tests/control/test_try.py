"""`servetune try` as a user runs it, on a small seeded model."""

import json
import random
import signal
import zipfile

import pytest
import yaml
from typer.testing import CliRunner

from control.command import start
from servetune.control.cli import app
from servetune.control.trying.bench import PLAIN, Bench
from servetune.control.trying.bodies import BYTES, read_bodies
from servetune.control.trying.progress import Progress
from servetune.control.trying.server_tuning import largest_batch
from servetune.hosts.torchserve.archives import make_archive

# Like many, it decodes the body itself, and so fails on JSON that TorchServe has parsed.
HANDLER = """
import json
import torch

class Handler:
    def initialize(self, context):
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3)
        self.model = torch.nn.Sequential(*layers).eval()

    def handle(self, data, context):
        rows = torch.tensor([json.loads(row["body"].decode())["x"] for row in data])
        with torch.inference_mode():
            scores = self.model({rows}).softmax(-1)
        return [dict(label=int(row.argmax()), score=float(row.max())) for row in scores]
"""
QUICK = ["--set=precisions=fp32", "--set=min_speedup=0", "--set=min_samples=100"]


def archive(folder, rows="rows", **config):
    (folder / "own.py").write_text(HANDLER.format(rows=rows))
    make_archive(folder / "m.mar", "m", folder / "own.py", [], config)
    return folder / "m.mar"


def requests(folder, count=150, key="x", more=()):
    draw = random.Random(0)
    rows = [{key: [draw.gauss(0, 2) for _ in range(4)]} for _ in range(count)]
    (folder / "r.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in [*rows, *more]))
    return folder / "r.jsonl"


@pytest.mark.server
def test_it_measures_searches_and_bakes_and_leaves_nothing_else(tmp_path):
    theirs = tmp_path / "their store"
    model = archive(tmp_path, responseTimeout=99, servetune={"store": str(theirs)})
    given = requests(tmp_path, more=[{"x": "no numbers"}])
    options = ["--json", "--bake", tmp_path / "out.mar", "--min-speedup=100", "--set=mode=frozen"]
    options += ["--clients=2", "--p99=5s"]
    process, left = start(tmp_path, "try", model, "--requests", given, *options, *QUICK)
    printed, progress = process.communicate()

    assert process.returncode == 1 and progress.endswith("under 100.\n"), progress
    assert not left() and not theirs.exists() and not (tmp_path / "users own store").exists()
    assert not list(tmp_path.glob("servetune-*")) and not list(tmp_path.glob("ts-*"))
    found = json.loads(printed)
    assert [found[key] for key in ("requests", "failed", "refused", "changed")] == [151, 0, 1, 0]
    assert found["engine"]["label"] == "fp32" and found["engine_share"] > 0.9
    assert found["speedup"] == round(found["before"]["p50_ms"] / found["after"]["p50_ms"], 3)
    assert list(found["stages_ms"]) == ["frontend", "preprocessing", "model", "postprocessing"]
    assert any(trial["batch_size"] == 2 for trial in found["server"]["tried"]) or (
        found["server"]["best"]["workers"] == 2
    )

    with zipfile.ZipFile(tmp_path / "out.mar") as baked:
        config, names = yaml.safe_load(baked.read("model-config.yaml")), baked.namelist()
    best, ours = found["server"]["best"], config["servetune"]
    assert (config["minWorkers"], config["batchSize"]) == (best["workers"], best["batch_size"])
    assert (ours["threads"], ours["mode"], ours["store"]) == (
        best["threads"],
        "frozen",
        str(theirs),
    )
    assert config["responseTimeout"] == 99 and "build_threads" not in ours
    assert any(name.endswith("model.onnx") for name in names)


@pytest.mark.server
def test_requests_that_the_plain_archive_refuses_are_told_before_any_tuning(tmp_path):
    given = requests(tmp_path, key="y")
    process, left = start(tmp_path, "try", archive(tmp_path), "--requests", given, *QUICK)
    said = process.communicate()[1]
    assert process.returncode == 1 and not left()
    assert "The plain archive refuses" in said and "line 1," in said and "KeyError: 'x'" in said
    assert "Recording" not in said and "Traceback" not in said


@pytest.mark.server
def test_ctrl_c_leaves_no_process_and_no_sample(tmp_path):
    given = requests(tmp_path)
    process, left = start(tmp_path, "try", archive(tmp_path), "--requests", given, *QUICK)
    with process:
        assert any("loading the model" in line for line in process.stderr)
        assert len(left()) >= 5 and list(tmp_path.glob("servetune-try-*/store/models/*/traffic/*"))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130 and not left()
    assert not list(tmp_path.glob("servetune-*"))


@pytest.mark.server
def test_batching_is_not_offered_where_it_changes_a_response(tmp_path):
    bodies = [body._replace(kind=BYTES) for body in read_bodies(requests(tmp_path))]
    bench = Bench(archive(tmp_path, rows="rows / rows.abs().max()"), {}, tmp_path)
    bench.write_plain(PLAIN, {})
    with bench.server, bench.serving(PLAIN):
        size, (note,) = largest_batch(bench, bodies, 4, Progress())
    assert size == 1 and "it changes the response to line" in note


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "150 distinct, where 300 are needed. Give more, or pass --set min_samples=150"),
        (["--set=precision=int8"], "Did you mean precisions"),
        ([*QUICK, "--p99=50"], "with its unit"),
        ([*QUICK, "--bake={tmp}/m.mar"], "is the input"),
        ([*QUICK, "--bake={tmp}/out.zip"], "End it in .mar"),
    ],
)
def test_a_wrong_option_is_explained_before_a_server_starts(tmp_path, options, words):
    given = ["try", str(archive(tmp_path)), f"--requests={requests(tmp_path)}"]
    result = CliRunner().invoke(app, [*given, *(each.format(tmp=tmp_path) for each in options)])
    assert words in str(result.exception) and "Starting" not in result.output


def test_the_release_is_shown():
    assert CliRunner().invoke(app, ["--version"]).output.startswith("servetune 0.")
