"""`servetune try`, and `demo`, which is `try` on a ready-made archive."""

import json
import re
from pathlib import Path
from typing import Annotated, Optional

import typer

from servetune.control.commands.prepare import Assignments
from servetune.control.terminal import new_console
from servetune.control.trying.bodies import read_bodies
from servetune.control.trying.progress import Progress
from servetune.control.trying.responses import TOLERANCE
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.model_config import parse_assignments

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

Keep = Annotated[
    Optional[Path],
    typer.Option(metavar="DIR", help="A new folder for the logs, the report and the samples."),
]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", min=1, help="How long to wait for tuning.")
]


def try_(
    archive: Annotated[
        Path, typer.Argument(metavar="ARCHIVE", help="A .mar, a .tar.gz or a model folder.")
    ],
    requests: Annotated[
        Path,
        typer.Option(
            metavar="PATH", help="A folder with one body a file, JSON lines, or one text a line."
        ),
    ],
    assignments: Assignments = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    bake: Annotated[
        Optional[Path], typer.Option(metavar="OUT", help="Write the archive that was measured.")
    ] = None,
    min_speedup: Annotated[
        Optional[float],
        typer.Option(metavar="X", min=0, help="Exit with 1 if the median request gains less."),
    ] = None,
    clients: Annotated[
        Optional[int],
        typer.Option(metavar="N", min=1, max=1024, help="Tune the server too, for this many."),
    ] = None,
    p99: Annotated[
        Optional[str], typer.Option(metavar="TIME", help="The latency to keep within, as 50ms.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="SHARE", min=0, max=1, help="How far a number may move.")
    ] = TOLERANCE,
    keep: Keep = None,
    timeout: Timeout = 3600,
) -> None:
    """Tune an archive on a private TorchServe, and show what its clients would see."""
    # These import numpy and jinja2, which the other commands can do without.
    from servetune.control.trying.story import Plan, try_archive, work_folder
    from servetune.control.trying.summary import print_summary

    overrides, p99_ms = parse_assignments(assignments or ()), _milliseconds(p99)
    plan = Plan(archive, overrides, bake, clients, p99_ms, tolerance, timeout, keep is not None)
    bodies = read_bodies(requests)
    with work_folder(keep) as folder, Progress() as progress:
        outcome = try_archive(plan, bodies, requests, folder, progress)
    if as_json:
        print(json.dumps(outcome.document(), indent=2))
    else:
        print_summary(new_console(), outcome, keep)
    if faults := outcome.faults(min_speedup, bake):
        raise ServeTuneError("\n".join(faults))


def _milliseconds(text: Optional[str]) -> Optional[float]:
    if text is None:
        return None
    match = re.fullmatch(r"(\d*\.?\d+)\s*(m?)s(ec(onds?)?)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ServeTuneError(f"--p99 is {text!r}: expected a time with its unit, as 50ms or 0.2s.")
    return float(match[1]) * (1 if match[2] else 1000)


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
    keep: Keep = None,
    timeout: Timeout = 1800,
) -> None:
    """Try a pretrained model, behind a ready-made handler."""
    from servetune.control.demo.story import run_demo

    run_demo(model, traffic, parse_assignments(assignments or ()), keep, timeout)
