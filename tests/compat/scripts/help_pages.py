"""Prints the help page of each command that is named, with no line wrapped."""

import contextlib
import io
import json
import os
import re
import runpy
import sys

os.environ |= {"COLUMNS": "400", "TERMINAL_WIDTH": "400", "TYPER_USE_RICH": "1"}
pages = {}
for command in sys.argv[1:]:
    sys.argv = ["servetune", command, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as page:
        try:
            runpy.run_module("servetune", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
    pages[command] = re.sub(r"\x1b\[[\d;]*m", "", page.getvalue())
print(json.dumps(pages))
