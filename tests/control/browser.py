"""Laying a page out in headless Chromium, and asking what it shows."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

# The page has no script of its own, so a frame around it does the measuring.
FRAME = """<!DOCTYPE html><meta charset="utf-8"><pre></pre>
<iframe width="{width}" height="800" srcdoc="{page}" onload="
  const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
  const box = element => element.getBoundingClientRect().toJSON();
  document.querySelector('pre').textContent = JSON.stringify({script});
"></iframe>"""


def evaluate(page: str, script: str, folder: Path, width: int = 1000):
    """The value of a JavaScript expression, which may use `page`, `all` and `box`."""
    names = ("chromium", "chromium-browser", "google-chrome")
    browser = next(filter(None, map(shutil.which, names)), None)
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    frame = folder / "frame.html"
    markup = FRAME.format(width=width, page=html.escape(page), script=html.escape(script))
    frame.write_text(markup, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    command = [browser, *flags.split(), f"--user-data-dir={folder / 'browser'}", "--dump-dom"]
    done = subprocess.run([*command, frame.as_uri()], capture_output=True, check=True, timeout=120)
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", done.stdout.decode())[1]))
