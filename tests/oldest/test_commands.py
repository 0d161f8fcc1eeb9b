"""The command line, whose options typer reads from annotations."""

import json
import subprocess
import sys

import typer

from servetune.control.cli import app


def test_every_option_has_its_own_name_and_help():
    commands = typer.main.get_command(app).commands.values()
    options = [p for command in commands for p in command.params if p.param_type_name == "option"]
    assert options and not [option.name for option in options if not option.help]
    printed = subprocess.check_output([sys.executable, "-m", "servetune", "status", "--json"])
    assert json.loads(printed) == []
