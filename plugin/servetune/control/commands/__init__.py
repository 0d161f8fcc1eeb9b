"""The commands of `servetune`: their options, and what they print."""

# On Python 3.9 typer ignores postponed annotations, so these files must not ask for them.
