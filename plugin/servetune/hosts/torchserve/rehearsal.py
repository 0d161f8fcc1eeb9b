"""For `servetune doctor`: loads an archive's handler as a worker would, in a process of its own."""

from __future__ import annotations

import importlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from servetune.backends.finding import Finding
from servetune.errors import ServeTuneError, one_line, place_of
from servetune.hosts.torchserve.archive_forms import MANIFEST

SUBJECT, REMEDY = "Handler", "Serve the archive unwrapped, and read the worker's log."
_STOCK = ("image_classifier", "image_segmenter", "object_detector")


def check(archive: str = "") -> Iterator[Finding]:
    """With no archive, whether the stock handlers can be imported."""
    if not archive:
        yield _stock_handlers()
        return
    from servetune.hosts.torchserve.archives import wrap_archive

    with tempfile.TemporaryDirectory(prefix="servetune-doctor-") as scratch:
        try:
            notes = wrap_archive(Path(archive), folder := Path(scratch, "model"))
        except ServeTuneError as error:
            found, _, remedy = str(error).partition(". ")
            yield Finding("Archive", "fault", found, remedy)
            return
        yield Finding("Archive", "ok", f"{archive} can be wrapped", " ".join(notes))
        yield from _load(folder)


def _stock_handlers() -> Finding:
    try:
        for name in _STOCK:
            importlib.import_module(f"ts.torch_handler.{name}")
    except ImportError as error:
        found = f"TorchServe's {name} cannot be imported: {error}"
        remedy = f"If an archive uses one, run: pip install {_package(error)}"
        return Finding("Stock handlers", "warning", found, remedy)
    return Finding("Stock handlers", "ok", ", ".join(_STOCK))


def _package(error: ImportError) -> str:
    module = (error.name or "").partition(".")[0]
    return {"PIL": "pillow", "yaml": "pyyaml", "cv2": "opencv-python"}.get(module, module)


def _load(folder: Path) -> Iterator[Finding]:
    import torch

    from servetune.hosts.torchserve.user_handler import fresh_context, host_of, start_handler
    from servetune.serving.interception import Interception

    model = json.loads((folder / MANIFEST).read_bytes())["model"]
    if "configFile" not in model:
        remedy = "Its script is loaded by SageMaker's toolkit, so deploy it to see."
        yield Finding(SUBJECT, "warning", "not loaded: this is a SageMaker archive", remedy)
        return
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    context = fresh_context("doctor", folder, 0 if torch.cuda.is_available() else None, 1)
    name = context.model_yaml_config["servetune"]["handler"]
    try:
        roots = start_handler(name, context).roots
    except Exception as error:  # noqa: BLE001 - the user's own code may raise anything
        remedy = "Mend that line, and archive the model again."
        if isinstance(error, ModuleNotFoundError):
            remedy = f"For {sys.executable}, run: pip install {_package(error)}"
            if model.get("requirementsFile"):
                remedy += ". The archive's requirements are not installed for this check."
        found = f"{name} does not load: {one_line(error)}, at {place_of(error)}"
        yield Finding(SUBJECT, "fault", found, remedy)
        return
    yield Finding(SUBJECT, "ok", f"{name} loads")
    worker = Interception(host_of(context, roots), folder / "unused-store")
    refusals = [i.refusal(why) for i in worker.roots if (why := i.watch.check())]
    for refusal in filter(None, (worker.refusal, *refusals)):
        yield Finding("Modules", "warning", refusal.what, refusal.remedy)
    if worker.interceptors and not refusals:
        paths = ", ".join(i.path for i in worker.roots)
        yield Finding("Modules", "ok", f"{paths}, on {worker.device}")
