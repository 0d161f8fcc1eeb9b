"""The commands that act on one served model, or write a file of it."""

import re
from pathlib import Path
from typing import Annotated, Optional

import typer

from servetune.control import bake as baking
from servetune.control import operations
from servetune.control.status import one_version

Model = Annotated[str, typer.Argument(help="NAME or NAME/VERSION.")]
Timeout = Annotated[float, typer.Option(min=0, help="Seconds to wait for the workers.")]


def rebuild(
    model: Model,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the build has ended.")] = False,
    timeout: Timeout = 3600,
) -> None:
    """Build now, from the samples there are."""
    print(operations.rebuild(model, wait=wait, timeout=timeout))


def reload(model: Model, timeout: Timeout = operations.TIMEOUT) -> None:
    """Make every worker load its engine afresh. No request is dropped."""
    print(operations.reload(model, timeout=timeout))


def rollback(
    model: Model,
    signature: Annotated[
        Optional[str], typer.Option(metavar="ID", help="Only this signature's route; see status.")
    ] = None,
    timeout: Timeout = operations.TIMEOUT,
) -> None:
    """Go back to the engine before, or to the original."""
    print(operations.rollback(model, timeout=timeout, signature=signature))


def pin(
    model: Model,
    engine: Annotated[
        Optional[str],
        typer.Argument(help="An engine id or 'original'; by default the latest engine."),
    ] = None,
    timeout: Timeout = operations.TIMEOUT,
) -> None:
    """Serve one engine, or the original, and build nothing until unpinned."""
    print(operations.pin(model, engine, timeout=timeout))


def unpin(model: Model, timeout: Timeout = operations.TIMEOUT) -> None:
    """Let ServeTune choose again."""
    print(operations.unpin(model, timeout=timeout))


def purge(
    model: Model,
    engines: Annotated[
        bool, typer.Option("--engines", help="Also delete every engine, with its statistics.")
    ] = False,
    timeout: Timeout = operations.TIMEOUT,
) -> None:
    """Delete all that requests have left. Engines that hold no word of one stay."""
    print(operations.purge(model, timeout=timeout, engines=engines))


def report(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="NAME, or NAME/VERSION.")],
    output: Annotated[
        Optional[Path],
        typer.Option("--output", "-o", metavar="FILE", help="By default, MODEL-report.html."),
    ] = None,
) -> None:
    """Write one HTML page on a model's traffic, engines, candidates and history."""
    from servetune.control.report.page import write_report  # Keeps jinja2 out of other commands.

    name = re.sub(r"[^\w.-]", "-", model)
    typer.echo(f"Wrote {write_report(model, output or Path(f'{name}-report.html'))}")


def samples(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    signature: Annotated[
        Optional[str], typer.Option(help="Which signature, by id; by default the busiest.")
    ] = None,
) -> None:
    """Write a served model's calibration set, profiles and ONNX graph, for offline tools."""
    from servetune.library.recorded_traffic import write_samples

    served = one_version(model)
    print(write_samples(served.model, served.targets.values(), output, signature))


def bake(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .mar, .tar.gz or folder.")],
    archive: Annotated[
        Optional[Path], typer.Option(help="The archive that is served, if no worker runs here.")
    ] = None,
) -> None:
    """Write an archive that starts tuned: it holds the current engine, and no samples."""
    print(baking.bake(model, output, archive))
