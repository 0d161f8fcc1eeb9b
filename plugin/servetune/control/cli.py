"""The `servetune` command."""

from __future__ import annotations

import importlib.metadata
import sys

import typer

from servetune.control.commands import operate, prepare, trying
from servetune.control.commands.build import build
from servetune.control.commands.status import status
from servetune.errors import ServeTuneError, Unreachable

app = typer.Typer(
    help="Makes a model that TorchServe serves faster, from its own traffic.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("try")(trying.try_)
for command in (
    *(trying.demo, prepare.wrap, status),
    *(operate.rebuild, operate.reload, operate.rollback, operate.pin, operate.unpin, operate.purge),
    *(operate.report, prepare.doctor, prepare.endpoint, build, operate.samples, operate.bake),
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"servetune {importlib.metadata.version('servetune')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", help="Show the release.", is_eager=True, callback=_show_version
    ),
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="servetune")
    except Unreachable as error:
        sys.exit(f"{error}. {Unreachable.REMEDY}")
    except ServeTuneError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error}. Check that path, its permissions and the free space there.")
