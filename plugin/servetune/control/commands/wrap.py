"""`servetune wrap`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from servetune.hosts.torchserve.archives import wrap_archive
from servetune.hosts.torchserve.model_config import parse_assignments
from servetune.hosts.torchserve.processes import exit_on_signals

Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A setting, such as gate.min_cosine=0.995. Repeatable."
    ),
]


def wrap(
    source: Annotated[
        Path, typer.Argument(metavar="IN", help="A .mar file, a .tar.gz file or a model folder.")
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="OUT", help="The new archive. Its ending decides its form."
        ),
    ],
    assignments: Assignments = None,
) -> None:
    """Make a self-tuning copy of a model archive."""
    exit_on_signals()
    for note in wrap_archive(source, output, parse_assignments(assignments or ())):
        typer.echo(f"Note: {note}", err=True)
    typer.echo(f"Wrote {output}. Serve it with TorchServe as you would {source}.")
