"""The `servetune` command."""

from __future__ import annotations

import sys

import typer

from servetune.control.commands import operate
from servetune.control.commands.bake import bake
from servetune.control.commands.build import build
from servetune.control.commands.demo import demo
from servetune.control.commands.doctor import doctor
from servetune.control.commands.endpoint import endpoint
from servetune.control.commands.report import report
from servetune.control.commands.samples import samples
from servetune.control.commands.status import status
from servetune.control.commands.wrap import wrap
from servetune.errors import ServeTuneError, Unreachable

app = typer.Typer(
    help="Makes a model that TorchServe serves faster, from its own traffic.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(demo, wrap, status),
    *(operate.rebuild, operate.reload, operate.rollback, operate.pin, operate.unpin, operate.purge),
    *(report, doctor, endpoint, build, samples, bake),
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="servetune")
    except Unreachable as error:
        sys.exit(f"{error}. {Unreachable.REMEDY}")
    except ServeTuneError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error}. Check that path, its permissions and the free space there.")
