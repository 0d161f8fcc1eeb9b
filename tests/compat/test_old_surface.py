"""What the released code offered to programs and scripts, as read from that code and its docs."""

import importlib.util
import re

import pytest

from compat.releases import TODAY

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def test_every_exported_name_takes_the_calls_that_it_took(old):
    before, now = old.ask("exports.py"), TODAY.ask("exports.py")
    assert before["build_engine"] and before["CalibrationSet.from_folder"]
    assert before.keys() - now.keys() == set()
    for name, parameters in before.items():
        ordered = [each for each in parameters if each[1] in POSITIONAL]
        assert now[name][: len(ordered)] == ordered, name
        assert [each for each in parameters if each not in now[name]] == [], name
        added = [each for each in now[name] if each not in parameters]
        assert all(default or kind.startswith("VAR_") for _, kind, default in added), name


def options(page):
    """By flag: whether it takes a value, whether it is required, and its default."""
    found = {}
    for flags, rest in re.findall(r"(?m)^\W[ *]+((?:--?[a-z][\w-]*[ ,]+)+)(.*)", page):
        default = re.search(r"\[default: (.*?)\]", rest)
        takes_value = re.match(r"<(?!bool>)|[A-Z=]{3,}", rest) is not None
        for flag in re.findall(r"[\w-]+", flags):
            found[flag] = takes_value, "[required]" in rest, default and default[1]
    return found


def arguments(page):
    """For each positional argument, whether it may be left out."""
    return [word.startswith("[") for word in re.search(r"\[OPTIONS\](.*)", page)[1].split()]


def test_every_command_has_its_arguments_and_flags(old):
    flags = old.value(
        "servetune.control.cli",
        "{name: [flag for p in command.params for flag in p.opts + p.secondary_opts"
        " if flag[0] == '-'] for name, command in typer.main.get_command(app).commands.items()}",
    )
    before, now = old.ask("help_pages.py", *flags), TODAY.ask("help_pages.py", *flags)
    assert options(before["rebuild"])["--timeout"] == (True, False, "3600")
    assert options(before["rebuild"])["--wait"] == (False, False, None)
    for command in flags:
        had, has = options(before[command]), options(now[command])
        assert had.keys() == {*flags[command], "--help"}
        assert {flag: has.get(flag) for flag in had} == had, command
        assert [flag for flag in has.keys() - had.keys() if has[flag][1]] == [], command
        took, takes = arguments(before[command]), arguments(now[command])
        assert takes[: len(took)] == took and all(takes[len(took) :]), command


def can_build_plans():
    import torch

    def installed(name):
        return importlib.util.find_spec(name) is not None

    return installed("modelopt") and (
        torch.cuda.is_available() if installed("tensorrt") else installed("tensorrt_rtx")
    )


def test_the_old_library_examples_run(old, tmp_path, monkeypatch):
    page = (old.plugin.parent / "docs/library.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if ".plan" in code and not can_build_plans():
            pytest.skip("the last example needs ModelOpt, and a TensorRT that can build here")
        exec(code, names)
    assert (tmp_path / "int8.onnx").exists() and (tmp_path / "model.plan").exists()
