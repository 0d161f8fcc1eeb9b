"""`servetune endpoint`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from servetune.hosts.torchserve.endpoint_jar import build_jar


def endpoint(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="TorchServe's plugins_path. Made if missing.")
    ],
) -> None:
    """Compile the management endpoint, /servetune/MODEL, into a plugins folder."""
    jar = build_jar(folder)
    typer.echo(f"Wrote {jar}. Start TorchServe with this line in its config.properties:")
    typer.echo(f"plugins_path={folder.absolute()}")
