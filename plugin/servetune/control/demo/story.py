"""The demo: `try`, on a pretrained model and on texts that may have labels."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from pathlib import Path

from servetune.control.demo.model import archive_model
from servetune.control.demo.texts import Texts, class_names, python_prose, read_texts
from servetune.control.terminal import new_console
from servetune.control.trying.bodies import TEXT, Body, require_enough
from servetune.control.trying.outcome import Outcome
from servetune.control.trying.progress import Progress
from servetune.control.trying.story import Plan, try_archive, work_folder
from servetune.control.trying.summary import print_summary
from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.model_config import apply_overrides
from servetune.settings import parse_settings

_OWN_TEXTS = 1000  # They decide the default model's INT8, and recording more only takes time.


def run_demo(
    model: str,
    traffic: Path | None,
    overrides: Mapping[str, object],
    keep: Path | None,
    timeout: float,
) -> None:
    """Raises ServeTuneError if a request failed, or tuning came to no outcome."""
    needed = parse_settings(apply_overrides({}, overrides)).min_samples
    given, source = read_texts(traffic) if traffic else python_prose(), traffic or "The demo"
    most = None if traffic else max(_OWN_TEXTS, 2 * needed)
    texts = enumerate([*dict.fromkeys(given.texts)][:most], 1)
    bodies = [Body(text.encode(), TEXT, f"text {number}") for number, text in texts]
    require_enough(len(bodies), needed, source)
    with work_folder(keep) as folder, Progress() as progress:
        progress.step(f"Archiving {model}")
        classes = archive_model(model, archive := folder / "unwrapped.mar")
        baked = folder / "wrapped.mar" if keep else None
        plan = Plan(archive, overrides, baked, timeout=timeout, keep=keep is not None)
        outcome = try_archive(plan, bodies, source, folder, progress)
    if given.labels and classes:
        outcome.notes.append(_accuracy(outcome, given, classes))
    print_summary(new_console(), outcome, keep)
    if faults := outcome.faults(None, None):
        raise ServeTuneError("\n".join(faults))


def _accuracy(outcome: Outcome, given: Texts, classes: Mapping[int, str]) -> str:
    truth = dict(zip(given.texts, class_names(given.labels or (), classes) or ()))
    known = [(p, label) for p in outcome.pairs if (label := truth.get(p.body.content.decode()))]
    if not known:
        return "The file's labels are not this model's classes, so no accuracy is given."
    before = statistics.fmean(pair.before.json()["label"] == label for pair, label in known)
    after = statistics.fmean(pair.after.json()["label"] == label for pair, label in known)
    return f"Accuracy on the file's labels: {before:.1%} before, {after:.1%} after."
