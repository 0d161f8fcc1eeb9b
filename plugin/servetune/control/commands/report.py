"""`servetune report`"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer


def report(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="NAME, or NAME/VERSION.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default, MODEL-report.html."),
    ] = None,
) -> None:
    """Write one HTML page on a model's traffic, engines, candidates and history."""
    from servetune.control.report.page import write_report  # Keeps jinja2 out of other commands.

    name = re.sub(r"[^\w.-]", "-", model)
    typer.echo(f"Wrote {write_report(model, output or Path(f'{name}-report.html'))}")
