"""The demo from start to end."""

from __future__ import annotations

import os
import random
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from servetune.control.demo.model import AFTER, BEFORE, make_archives
from servetune.control.demo.run import Run, is_settled
from servetune.control.demo.summary import print_candidates, print_comparison
from servetune.control.demo.texts import Texts, class_names, python_prose, read_texts
from servetune.control.report.page import write_report
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.java import build_jar
from servetune.hosts.torchserve.model_config import apply_overrides
from servetune.hosts.torchserve.processes import exit_on_signals
from servetune.hosts.torchserve.server import TorchServe
from servetune.machine import usable_cores
from servetune.settings import parse_settings

# Texts in the closing comparison. Accuracy needs more of them than latency does.
_TIMED, _LABELLED = 500, 2000


def run_demo(
    model: str,
    traffic: Path | None,
    overrides: Mapping[str, object],
    keep: Path | None,
    timeout: float,
) -> None:
    """Raises ServeTuneError if a request failed, or tuning came to no outcome."""
    console = Console(markup=False, highlight=False, emoji=False)
    needed = parse_settings(apply_overrides({}, overrides)).min_samples
    given = read_texts(traffic) if traffic else python_prose()
    if (distinct := len(set(given.texts))) < needed:
        raise ServeTuneError(
            f"{traffic or 'The built-in prose'} has {distinct:,} distinct texts, but tuning starts "
            f"at {needed:,}. Give more texts, or pass --set min_samples={distinct}."
        )

    exit_on_signals()
    with _workdir(keep) as folder:
        console.print(f"Archiving and wrapping {model}")
        store, home = folder / "model_store", folder / "store"
        classes = make_archives(model, store, overrides)
        properties = _endpoint_properties(console, folder / "plugins")
        # The demo never lets its worker rest, and a builder gets only a tenth of a busy core.
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // 2))
        console.print(f"Starting TorchServe with both archives, and OMP_NUM_THREADS={threads}")
        with TorchServe(
            store,
            {name: f"{name}.mar" for name in (BEFORE, AFTER)},
            workdir=folder,
            env={"SERVETUNE_HOME": str(home), "OMP_NUM_THREADS": threads},
            properties=properties,
        ) as server:
            console.print(f"Sending {len(given.texts):,} texts to port {server.ports['inference']}")
            run = Run(server, home, console)
            status = run.tune(given.texts, timeout)
            console.print("Measuring both archives side by side")
            texts, truth = _closing_texts(console, given, classes)
            before, after = run.side_by_side(texts)
            if properties:
                _show_endpoint(console, server)
            settled, status = is_settled(status), run.status()
            report = write_report(AFTER, folder / "report.html", home) if keep and status else None

        print_candidates(console, status)
        print_comparison(console, before, after, truth)
        console.print(f"Failed requests: {len(run.failures)} of {run.sent:,}")
        if report:
            command = f"SERVETUNE_HOME={shlex.quote(str(home))} servetune status {AFTER}"
            console.print(f"Report: {report}\nStatus: {command}", soft_wrap=True)

    logs = f"The logs are in {keep}." if keep else "Run again with --keep DIR to keep the logs."
    if run.failures:
        first = run.failures[0]
        raise ServeTuneError(f"A request failed with {first.status}: {first.text[:300]} {logs}")
    if not (settled or is_settled(status)):
        raise ServeTuneError(
            f"Tuning came to no outcome. Give more texts, or raise --timeout. {logs}"
        )


@contextmanager
def _workdir(keep: Path | None) -> Iterator[Path]:
    if keep is None:
        with tempfile.TemporaryDirectory(prefix="servetune-demo-") as folder:
            yield Path(folder)
        return
    try:
        keep.mkdir(parents=True, exist_ok=True)
        used = any(keep.iterdir())
    except OSError as error:
        raise ServeTuneError(f"{keep}: {error.strerror}. Give --keep a new folder.") from None
    if used:
        raise ServeTuneError(f"{keep} is not empty. Give --keep a new folder.")
    yield keep.absolute()


def _endpoint_properties(console: Console, plugins: Path) -> dict[str, str]:
    try:
        build_jar(plugins)
    except ServeTuneError as error:
        console.print(f"Going on without the management endpoint: {error}")
        return {}
    return {"plugins_path": plugins.name}  # Relative to the server's folder.


def _show_endpoint(console: Console, server: TorchServe) -> None:
    console.print("On the management port, with its token:")
    for method, path in (("GET", f"/servetune/{AFTER}"), ("POST", f"/servetune/{AFTER}/reload")):
        reply = server.manage(method, path)
        said = reply.json() if reply.status else {"message": reply.text}
        console.print(f"  {method} {path}: {reply.status} {said.get('message') or said['state']}")


def _closing_texts(
    console: Console, given: Texts, classes: Mapping[int, str]
) -> tuple[list[str], list[str | None] | None]:
    truth = class_names(given.labels, classes) if given.labels and classes else None
    if given.labels and truth is None:
        console.print("The file's labels are not this model's classes, so no accuracy is given.")
    count = min(len(given.texts), _LABELLED if truth else _TIMED)
    rows = random.Random(0).sample(range(len(given.texts)), count)
    return [given.texts[at] for at in rows], truth and [truth[at] for at in rows]
