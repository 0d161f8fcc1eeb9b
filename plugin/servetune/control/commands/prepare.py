"""The commands that need no served model: `demo`, `wrap`, `doctor` and `endpoint`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from servetune.control.doctor.checks import run_checks
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archives import wrap_archive
from servetune.hosts.torchserve.java import build_jar
from servetune.hosts.torchserve.model_config import parse_assignments
from servetune.hosts.torchserve.processes import exit_on_signals

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}

Assignments = Annotated[
    Optional[list[str]],
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A setting, such as gate.min_cosine=0.995. Repeatable."
    ),
]


def demo(
    model: Annotated[
        str, typer.Option(help="A text classifier or encoder: a Hugging Face name, or a folder.")
    ] = DEFAULT_MODEL,
    traffic: Annotated[
        Optional[Path],
        typer.Option(
            metavar="FILE",
            help="Texts to send: one a line, or a CSV or TSV table, with labels if you have them. "
            "By default, sentences of Python's language reference.",
        ),
    ] = None,
    assignments: Assignments = None,
    keep: Annotated[
        Optional[Path],
        typer.Option(metavar="DIR", help="A new folder for the archives, logs, store and report."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="How long to wait for tuning.")
    ] = 1800,
) -> None:
    """Tune a pretrained model in a real TorchServe, and compare it with the untuned one."""
    from servetune.control.demo.story import run_demo  # Keeps numpy out of the other commands.

    run_demo(model, traffic, parse_assignments(assignments or ()), keep, timeout)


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


def doctor() -> None:
    """Check Java, TorchServe, the backends, the GPU and the store, and say how to mend each."""
    faults = []
    for finding in run_checks():
        level = typer.style(f"{finding.level:8}", fg=_COLOURS[finding.level])
        typer.echo(f"{level}{finding.subject}: {finding.found}")
        if finding.remedy:
            typer.echo(f"{'':8}{finding.remedy}")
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
