"""`servetune bake`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from servetune.control import bake as baking
from servetune.control.commands.operate import Model


def bake(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .mar, .tar.gz or folder.")],
    archive: Annotated[
        Path | None, typer.Option(help="The archive that is served, if no worker runs here.")
    ] = None,
) -> None:
    """Write an archive that starts tuned: it holds the current engine, and no samples."""
    print(baking.bake(model, output, archive))
