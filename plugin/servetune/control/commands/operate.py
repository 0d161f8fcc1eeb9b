"""`servetune rebuild`, `reload`, `rollback`, `pin`, `unpin` and `purge`."""

from __future__ import annotations

from typing import Annotated

import typer

from servetune.control import operations

Model = Annotated[str, typer.Argument(help="NAME or NAME/VERSION.")]
Timeout = Annotated[float, typer.Option(min=0, help="Seconds to wait for the workers.")]


def rebuild(
    model: Model,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the build has ended.")] = False,
    timeout: Timeout = 3600,
) -> None:
    """Build now, from the samples there are."""
    print(operations.rebuild(model, wait=wait, timeout=timeout))


def reload(model: Model, timeout: Timeout = operations.TIMEOUT) -> None:
    """Make every worker load its engine afresh. No request is dropped."""
    print(operations.reload(model, timeout=timeout))


def rollback(
    model: Model,
    signature: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this signature's route; see status.")
    ] = None,
    timeout: Timeout = operations.TIMEOUT,
) -> None:
    """Go back to the engine before, or to the original."""
    print(operations.rollback(model, timeout=timeout, signature=signature))


def pin(
    model: Model,
    engine: Annotated[
        str | None, typer.Argument(help="An engine id or 'original'; by default the latest engine.")
    ] = None,
    timeout: Timeout = operations.TIMEOUT,
) -> None:
    """Serve one engine, or the original, and build nothing until unpinned."""
    print(operations.pin(model, engine, timeout=timeout))


def unpin(model: Model, timeout: Timeout = operations.TIMEOUT) -> None:
    """Let ServeTune choose again."""
    print(operations.unpin(model, timeout=timeout))


def purge(
    model: Model,
    engines: Annotated[
        bool, typer.Option("--engines", help="Also delete every engine, with its statistics.")
    ] = False,
    timeout: Timeout = operations.TIMEOUT,
) -> None:
    """Delete all that requests have left. Engines that hold no word of one stay."""
    print(operations.purge(model, timeout=timeout, engines=engines))
