"""The examples of docs/library.md and docs/tune.md, run as they are written."""

import re
import shlex
from pathlib import Path

import pytest

import servetune

DOCS = Path(__file__).parents[2] / "docs"


def blocks(language, page="library.md"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_examples_of_tune_run(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVETUNE_HOME", str(tmp_path))
    exec("\n".join(blocks("python", "tune.md")), names := {})
    assert names["tuning"].status()["rows"] == 1


def test_the_examples_run(tmp_path, monkeypatch, command, request):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks("python"):
        if ".plan" in code:
            request.getfixturevalue("trt")
        exec(code, names)
    for line in blocks("sh")[0].splitlines():  # the other needs a served model: see its own tests
        assert "Wrote" in command(*shlex.split(line.removeprefix("servetune build")))


@pytest.mark.parametrize("name", sorted(set(servetune.__all__) - {"BuildResult"}))
def test_each_entry_point_has_an_example(name):
    assert name in "".join(blocks("python") + blocks("python", "tune.md"))
