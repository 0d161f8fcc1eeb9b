"""`servetune demo` as a user runs it, on a small seeded model."""

import random
import re

import pytest
from typer.testing import CliRunner

from control.browser import evaluate
from control.command import start
from control.seeded import VOCABULARY, save_classifier
from servetune.control.cli import app


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("model"))


@pytest.mark.server
def test_the_demo_tunes_compares_reports_and_leaves_no_process(model, tmp_path):
    rng = random.Random(0)
    texts = (" ".join(rng.choices(VOCABULARY[5:36], k=rng.randint(4, 20))) for _ in range(500))
    traffic = tmp_path / "traffic.tsv"
    traffic.write_text("".join(f"{text}\t{rng.choice(['no', 'yes'])}\n" for text in texts))
    options = ["--model", model, "--traffic", traffic, "--keep", tmp_path / "kept"]
    settings = ["--set=precisions=fp32", "--set=min_speedup=0", "--set=min_samples=480"]
    settings += ["--set=gate.max_accuracy_loss=10", "--set=gate.min_agreement=0.8"]
    process, left = start(tmp_path, "demo", *options, *settings)
    output = "".join(process.communicate())

    assert process.returncode == 0, output
    assert not left()
    assert not (tmp_path / "users own store").exists()
    for line in (
        r"exporting model",  # progress is polled, so only a long stage is sure to show
        r"fp32 +published +[\d.]+x original +loses 0.00 points",
        r"Median +[\d.]+ ms +[\d.]+ ms",
        r"Accuracy on the file's labels: (\S+)% before, \1% after",
        r"answered 100.0% of the requests",
        r"Changed: 0 of 100 responses",
        r"Failed requests: 0",
    ):
        assert re.search(line, output), output
    assert [line for line in output.splitlines() if len(line) > 80 and "/" not in line] == []

    page = tmp_path / "page.html"
    env = {"SERVETUNE_HOME": str(tmp_path / "kept" / "store")}
    assert CliRunner().invoke(app, ["report", "wrapped", "-o", str(page)], env=env).exit_code == 0
    parts = "['.bar', '.profile', '.latency', '.point', 'li'].map(query => all(query).length)"
    assert all(evaluate(page.read_text(encoding="utf-8"), parts, tmp_path))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--set", "precision=int8"], "Did you mean precisions"),
        (["--traffic", "{tmp}/few.txt"], "2 distinct, where 300"),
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
    assert "Starting" not in result.output
