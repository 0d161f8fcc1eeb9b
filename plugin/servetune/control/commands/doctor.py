"""`servetune doctor`"""

from __future__ import annotations

import typer

from servetune.control.doctor.checks import run_checks
from servetune.errors import ServeTuneError

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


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
