"""Writing a file so that a failure leaves neither a part of it nor damage to an earlier one."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A draft path with the name of `target`, in a private folder beside it.

    If the block succeeds, the files in that folder move up, the draft itself last.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".servetune-") as folder:
        draft = Path(folder, target.name)
        yield draft
        for file in sorted(Path(folder).iterdir(), key=draft.__eq__):
            file.replace(target.with_name(file.name))
