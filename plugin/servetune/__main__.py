"""`python -m servetune`."""

from servetune.control.cli import main

main()
