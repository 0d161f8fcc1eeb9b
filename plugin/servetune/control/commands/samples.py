"""`servetune samples`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from servetune.control.commands.operate import Model


def samples(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    signature: Annotated[
        str | None, typer.Option(help="Which signature, by id; by default the busiest.")
    ] = None,
) -> None:
    """Write a served model's calibration set, profiles and ONNX graph, for offline tools."""
    from servetune.control.status import one_version
    from servetune.library.recorded_traffic import write_samples

    served = one_version(model)
    print(write_samples(served.model, served.targets.values(), output, signature))
