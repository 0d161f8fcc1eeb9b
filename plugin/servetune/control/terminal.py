"""Printing so that it reads well at any width, and users' text stays text."""

from __future__ import annotations

import os
import textwrap

from rich.console import Console
from rich.table import Table


def new_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(console: Console, text: str, hanging: int = 0, style: str | None = None) -> None:
    """With no control character. It is wrapped only between words, and not for a pipe."""
    shown = "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)
    shown = shown.encode(console.encoding, "backslashreplace").decode(console.encoding)
    has_width = console.is_terminal or "COLUMNS" in os.environ
    lines = textwrap.wrap(
        shown,
        console.width if has_width else len(shown) + 1,
        subsequent_indent=" " * hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )
    console.print("\n".join(lines), soft_wrap=True, style=style)


def plain_table(*headings: str) -> Table:
    """A word that is too long for its column is folded, and never cut."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table
