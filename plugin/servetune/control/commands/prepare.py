"""The commands that need no served model: `wrap`, `doctor` and `endpoint`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from servetune.control.doctor.checks import run_checks
from servetune.control.terminal import new_console, say
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archives import wrap_archive
from servetune.hosts.torchserve.java import build_jar
from servetune.hosts.torchserve.model_config import parse_assignments
from servetune.hosts.torchserve.processes import exit_on_signals

_COLOURS = {"warning": "yellow", "fault": "red"}

Assignments = Annotated[
    Optional[list[str]],
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A setting, such as gate.min_cosine=0.995. Repeatable."
    ),
]


def wrap(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="IN", help="A .mar, a .tar.gz or a model folder, for TorchServe or SageMaker."
        ),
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
    typer.echo(f"Wrote {output}. Serve it as you would {source}.")


def doctor(
    archive: Annotated[
        Optional[Path],
        typer.Argument(metavar="[ARCHIVE]", help="Also load this archive's handler."),
    ] = None,
) -> None:
    """Check Java, TorchServe, the backends, the GPU and the store, and say how to mend each."""
    console, faults = new_console(), []
    for finding in run_checks(archive):
        said = f"{finding.level:8}{finding.subject}: {finding.found}"
        say(console, said, hanging=8, style=_COLOURS.get(finding.level))
        if finding.remedy:
            say(console, f"{'':8}{finding.remedy}", hanging=8)
        if finding.level == "fault":
            faults.append(finding.subject)
    if faults:
        raise ServeTuneError(f"Not ready: {', '.join(faults)}. The remedies are above.")


def endpoint(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="TorchServe's plugins_path. Made if missing.")
    ],
) -> None:
    """Compile the management endpoint, /servetune/MODEL, into a plugins folder."""
    jar = build_jar(folder)
    typer.echo(f"Wrote {jar}. Start TorchServe with this line in its config.properties:")
    typer.echo(f"plugins_path={folder.absolute()}")
