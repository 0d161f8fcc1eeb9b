"""Making model archives, and making existing ones self-tuning."""

from __future__ import annotations

import json
import os
import posixpath
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from servetune.control.archive_forms import (
    MANIFEST,
    Member,
    form_of,
    read_archive,
    replacing,
    write_archive,
)
from servetune.control.model_config import ModelConfig, apply_overrides
from servetune.errors import ServeTuneError
from servetune.settings import parse_settings

ENTRY = "servetune_handler.py"
_CONFIG = "model-config.yaml"
_TIMEOUTS = (
    "The archive had no model config and now has one. TorchServe then takes responseTimeout and "
    "startupTimeout from that file alone, 120 s each by default. If you set other timeouts in "
    "config.properties or at registration, archive the model with a --config-file that has them."
)


def ready_made_handler(name: str) -> Path:
    """A file of the handlers folder, such as `text_classification`, in a wheel or a checkout."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "handlers"
    if not folder.is_dir():
        folder = package.parents[1] / "handlers"
    path = folder / f"{name.removesuffix('.py')}.py"
    if not path.is_file():
        known = ", ".join(sorted(each.stem for each in folder.glob("*.py")))
        raise ServeTuneError(f"{name} is not a ready-made handler. Choose one of: {known}.")
    return path


def wrap_archive(source: Path, target: Path, overrides: Mapping[str, object] = {}) -> list[str]:
    """Write a self-tuning copy of `source`. `overrides` maps dotted settings to their values.

    Returns notes for the user on what TorchServe will do differently with the copy.
    """
    try:
        check_paths(source, target)
        with read_archive(source) as members:
            write_archive(target, wrap_members(source, members, overrides))
            had_config = _read_manifest(source, members)["model"].get("configFile")
            return [] if had_config else [_TIMEOUTS]
    except OSError as error:
        raise ServeTuneError(
            f"{source} could not be copied to {target}: {error}. "
            "Check both paths, their permissions and the free space."
        ) from None


def wrap_members(
    source: Path, members: Mapping[str, Member], overrides: Mapping[str, object]
) -> dict[str, Member]:
    """The files of the self-tuning archive, given those of `source`."""
    manifest = _read_manifest(source, members)
    model = manifest["model"]
    if model.get("configFile"):
        config_name = posixpath.normpath(str(model["configFile"]))
        if config_name not in members:
            raise ServeTuneError(
                f"{source}: the manifest names the config {config_name!r}, which is not in the "
                "archive. Make the archive again with torch-model-archiver --config-file."
            )
        config = ModelConfig(members[config_name].read(), f"{source}: {config_name}")
    else:
        # A file that the manifest does not name is the handler's own, and stays as it is.
        config_name = _CONFIG
        while config_name in members:
            config_name = f"servetune-{config_name}"
        config = ModelConfig(b"", config_name)

    section = config.section
    if not isinstance(section, Mapping):
        section = parse_settings(section).model_dump(exclude_unset=True)
    if not _is_entry(model["handler"]):
        section = {**section, "handler": model["handler"]}
    section = apply_overrides(section, overrides)
    handler = parse_settings(section).handler
    if not handler or _is_entry(handler):
        raise ServeTuneError(
            f"{source}: servetune.handler does not name the model's own handler. "
            "Pass --set handler=FILE.py, or the name of a stock handler."
        )
    if handler != model["handler"] and handler.endswith(".py"):
        _check_handler(source, handler, members)

    model.update(handler=ENTRY, configFile=config_name)
    return {
        **members,
        MANIFEST: Member.of(json.dumps(manifest, indent=2).encode()),
        config_name: Member.of(config.with_section(section)),
        ENTRY: Member.of(ready_made_handler(ENTRY).read_bytes()),
    }


def _is_entry(handler: str) -> bool:
    return re.fullmatch(r"(.*/)?servetune_handler(\.py)?(:handle)?", handler) is not None


def _check_handler(source: Path, handler: str, members: Mapping[str, Member]) -> None:
    if posixpath.basename(handler) not in members:
        files = ", ".join(name for name in members if name.endswith(".py") and name != ENTRY)
        raise ServeTuneError(
            f"{source}: servetune.handler is {handler!r}, which is not in the archive. "
            f"Add it with --extra-files, or name one of its Python files: {files or 'none'}."
        )


def check_paths(source: Path, target: Path) -> None:
    if not source.exists():
        raise ServeTuneError(
            f"{source} does not exist. Name a .mar file, a .tar.gz file or a model folder."
        )
    here, there = source.resolve(), target.resolve()
    if there.is_relative_to(here) or (target.exists() and target.samefile(source)):
        raise ServeTuneError(
            f"{target} is the input, or lies inside it, and the input is never changed. "
            "Give -o another path."
        )
    if here.is_relative_to(there):
        raise ServeTuneError(
            f"{target} is a folder that holds the input. "
            f"Name the new archive itself, such as {target / 'tuned.mar'}."
        )


def _read_manifest(source: Path, members: Mapping[str, Member]) -> dict[str, Any]:
    remedy = "Make the archive with torch-model-archiver."
    if MANIFEST not in members:
        raise ServeTuneError(f"{source} has no {MANIFEST}, so it is no model archive. {remedy}")
    try:
        manifest = json.loads(members[MANIFEST].read())
    except ValueError as error:
        raise ServeTuneError(f"{source}: {MANIFEST} is not JSON ({error}). {remedy}") from None
    model = manifest.get("model") if isinstance(manifest, dict) else None
    if not (isinstance(model, dict) and model.get("handler") and isinstance(model["handler"], str)):
        raise ServeTuneError(f"{source}: {MANIFEST} names no model.handler. {remedy}")
    if not str(manifest.get("runtime", "python")).lower().startswith("python"):
        raise ServeTuneError(
            f"{source}: the runtime is {manifest['runtime']!r}, but only Python handlers can be "
            "tuned. Serve this archive as it is."
        )
    return manifest


def make_archive(
    target: Path,
    name: str,
    handler: Path | str,
    files: Sequence[Path],
    config: Mapping[str, Any] | None = None,
    version: str = "1.0",
    *,
    serialized_file: Path | None = None,
    model_file: Path | None = None,
    requirements_file: Path | None = None,
) -> None:
    """Run torch-model-archiver. `target`'s name decides the form.

    `handler` is a file, or a string for the manifest: a stock name, or `module:function` of one of
    `files`. A folder among `files` stands for its contents, as it does for the archiver.
    """
    form = {"mar": "zip-store", "tgz": "tgz", "folder": "no-archive"}[form_of(target)]
    options = {"model-name": name, "version": version, "archive-format": form}
    if isinstance(handler, Path) or os.path.isfile(handler):
        handler = os.path.abspath(handler)
    named = {"serialized": serialized_file, "model": model_file, "requirements": requirements_file}
    options |= {f"{kind}-file": str(path.absolute()) for kind, path in named.items() if path}

    with tempfile.TemporaryDirectory() as scratch, replacing(target) as draft:
        # The archiver reads commas and wildcards in --extra-files, so it gets a folder of links.
        # It also deletes $TMPDIR/NAME.
        links, temp = Path(scratch, "files"), Path(scratch, "temp")
        links.mkdir()
        temp.mkdir()
        for given in files:
            if not given.exists():
                raise ServeTuneError(f"{given} does not exist, so it cannot go into {target}.")
            for path in given.iterdir() if given.is_dir() else [given]:
                (links / path.name).unlink(missing_ok=True)
                (links / path.name).symlink_to(path.absolute())
        if config is not None:
            Path(scratch, _CONFIG).write_text(yaml.safe_dump(dict(config), sort_keys=False))
            options["config-file"] = str(Path(scratch, _CONFIG))
        options |= {"handler": handler, "extra-files": "."}
        options["export-path"] = str(draft.parent.absolute())
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        done = subprocess.run(
            [sys.executable, "-P", "-m", "model_archiver.model_packaging"]
            + [f"--{option}={value}" for option, value in options.items()],
            cwd=links,
            env={**os.environ, "TMPDIR": str(temp), "PYTHONPATH": search_path},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            said = " ".join(done.stderr.strip().splitlines()[-2:])
            hint = " Install torch-model-archiver." if "No module named" in said else ""
            raise ServeTuneError(f"torch-model-archiver could not make {target}: {said}{hint}")
        next(draft.parent.iterdir()).rename(draft)
