"""`servetune demo` as a user runs it, on a small seeded model."""

import os
import random
import re
import signal
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil
import pytest
from typer.testing import CliRunner

from control.browser import evaluate
from control.seeded import VOCABULARY, save_classifier
from servetune.control.cli import app

SERVETUNE = [sys.executable, "-c", "from servetune.control.cli import main; main()"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("model"))


def start_demo(folder, *options):
    """The process, and a function that lists what is left of it and its descendants."""
    mark = uuid.uuid4().hex
    env = {"DEMO_UNDER_TEST": mark, "OMP_NUM_THREADS": "1", "COLUMNS": "200", "TMPDIR": str(folder)}
    env["SERVETUNE_HOME"] = str(folder / "users own store")
    process = subprocess.Popen(
        [*SERVETUNE, "demo", *options],
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored, and the tests may be one.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def left():
        found = []
        for each in psutil.process_iter():
            with suppress(psutil.Error):
                found += [each] * (each.environ().get("DEMO_UNDER_TEST") == mark)
        return found

    return process, left


@pytest.mark.server
def test_the_demo_tunes_compares_reports_and_leaves_no_process(model, tmp_path):
    rng = random.Random(0)
    texts = (" ".join(rng.choices(VOCABULARY[5:36], k=rng.randint(4, 20))) for _ in range(500))
    traffic = tmp_path / "traffic.tsv"
    traffic.write_text("".join(f"{text}\t{rng.choice(['no', 'yes'])}\n" for text in texts))
    options = ["--model", model, "--traffic", traffic, "--keep", tmp_path / "kept"]
    settings = ["--set=precisions=fp32", "--set=min_speedup=0", "--set=min_samples=480"]
    settings += ["--set=gate.max_accuracy_loss=10", "--set=gate.min_agreement=0.8"]
    process, left = start_demo(tmp_path, *options, *settings)
    output = process.communicate()[0]

    assert process.returncode == 0, output
    assert not left()
    assert not (tmp_path / "users own store").exists()
    for line in (
        r"builder: ",
        r"POST /servetune/wrapped/reload: 200",
        r"fp32 +pass",
        r"agreement +1\b",
        r"Median +[\d.]+ ms +[\d.]+ ms",
        r"Accuracy +(\S+)% +\1%",
        r"an engine answered 100.0% and 100.0% of the labels",
        r"Failed requests: 0 of",
    ):
        assert re.search(line, output), output

    page = tmp_path / "page.html"
    env = {"SERVETUNE_HOME": str(tmp_path / "kept" / "store")}
    assert CliRunner().invoke(app, ["report", "wrapped", "-o", str(page)], env=env).exit_code == 0
    parts = "['.bar', '.profile', '.latency', '.point', 'li'].map(query => all(query).length)"
    assert all(evaluate(page.read_text(encoding="utf-8"), parts, tmp_path))


@pytest.mark.server
def test_ctrl_c_leaves_no_process_and_no_folder(model, tmp_path):
    process, left = start_demo(tmp_path, "--model", model)
    with process:
        assert any(line.startswith("Sending") for line in process.stdout)
        assert len(left()) >= 5
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[0]
    assert process.returncode == 130
    assert not left()
    assert not list(tmp_path.glob("servetune-demo-*"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--set", "precision=int8"], "Did you mean precisions"),
        (["--traffic", "{tmp}/few.txt"], "--set min_samples=2"),
        (["--traffic", "{tmp}/missing.txt"], "No such file"),
        (["--keep", "{tmp}"], "is not empty"),
        (["--model", "{tmp}/missing"], "is not a folder"),
        (["--model", "{tmp}"], "could not be loaded"),
    ],
)
def test_a_wrong_option_is_explained_before_a_server_starts(tmp_path, options, words):
    (tmp_path / "few.txt").write_text("one\ntwo\ntwo\n")
    result = CliRunner().invoke(app, ["demo", *(each.format(tmp=tmp_path) for each in options)])
    assert words in str(result.exception)
    assert "Starting TorchServe" not in result.output
