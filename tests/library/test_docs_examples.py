"""The examples of docs/library.md, run as they are written."""

import re
import shlex
from pathlib import Path

import pytest

import servetune

PAGE = (Path(__file__).parents[2] / "docs" / "library.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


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
    assert name in "".join(blocks("python"))
