"""`servetune demo`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from servetune.control.commands.wrap import Assignments
from servetune.hosts.torchserve.model_config import parse_assignments

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def demo(
    model: Annotated[
        str, typer.Option(help="A text classifier or encoder: a Hugging Face name, or a folder.")
    ] = DEFAULT_MODEL,
    traffic: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Texts to send: one a line, or a CSV or TSV table, with labels if you have them. "
            "By default, sentences of Python's language reference.",
        ),
    ] = None,
    assignments: Assignments = None,
    keep: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder for the archives, logs, store and report."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="How long to wait for tuning.")
    ] = 1800,
) -> None:
    """Tune a pretrained model in a real TorchServe, and compare it with the untuned one."""
    from servetune.control.demo.story import run_demo  # Keeps numpy out of the other commands.

    run_demo(model, traffic, parse_assignments(assignments or ()), keep, timeout)
