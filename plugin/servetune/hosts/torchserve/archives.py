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
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from servetune.errors import ServeTuneError
from servetune.hosts.sagemaker import archives as sagemaker
from servetune.hosts.torchserve.archive_forms import (
    MANIFEST,
    Member,
    form_of,
    read_archive,
    replacing,
    top_paths,
    write_archive,
)
from servetune.hosts.torchserve.model_config import ModelConfig, apply_overrides
from servetune.settings import SECTION, Settings, parse_settings
from servetune.store.baked import ADDED
from servetune.strict_json import read_json
from servetune.versions import python_module

ENTRY = "servetune_handler.py"
_CONFIG = "model-config.yaml"
_TIMEOUTS = (
    "The archive had no model config and now has one. TorchServe then takes responseTimeout and "
    "startupTimeout from that file alone, 120 s each by default. If you set other timeouts in "
    "config.properties or at registration, archive the model with a --config-file that has them."
)


def ready_made_handler(name: str) -> Path:
    """A file of the handlers folder, such as `text_classification`, in a wheel or a checkout."""
    package = Path(__file__).resolve().parents[2]
    folder = package / "handlers"
    if not folder.is_dir():
        folder = package.parents[1] / "handlers"
    path = folder / f"{name.removesuffix('.py')}.py"
    if not path.is_file():
        known = ", ".join(sorted(each.stem for each in folder.glob("*.py")))
        raise ServeTuneError(f"{name} is not a ready-made handler. Choose one of: {known}.")
    return path


def wrap_archive(
    source: Path,
    target: Path,
    overrides: Mapping[str, object] = {},
    baked: Mapping[str, Member] | None = None,
    serving: Mapping[str, int] = {},
) -> list[str]:
    """Write a self-tuning copy of `source`. `overrides` maps dotted settings to their values.

    `baked` has an engine's files, which take the place of all that serving has added. `serving`
    has new values for keys of TorchServe's in the model config.
    Returns notes for the user on what may not be as they meant it in the copy.
    """
    try:
        check_paths(source, target)
        flat = sagemaker.is_archive(top_paths(source))
        if flat and form_of(target) == "mar":
            raise ServeTuneError(
                f"{source} has no {MANIFEST} of TorchServe's and looks like a SageMaker archive, "
                f"but SageMaker loads no .mar file. End {target} in .tar.gz, or make the archive "
                "with torch-model-archiver."
            )
        notes: list[str] = []
        with read_archive(source, () if baked is None else ADDED, flat=flat) as members:
            if flat:
                _check_unnamed_configs(source, members, "Give them with --set, and remove them.")
                wrapped = sagemaker.wrap_members(source, members, overrides, notes, baked or {})
            else:
                wrapped = wrap_members(source, members, overrides, notes, serving)
                wrapped.update(baked or {})
            write_archive(target, wrapped, flat=flat)
        return notes
    except OSError as error:
        raise ServeTuneError(
            f"{source} could not be copied to {target}: {error}. "
            "Check both paths, their permissions and the free space."
        ) from None


def unwrap_archive(source: Path, target: Path, serving: Mapping[str, int] = {}) -> None:
    """Write a copy that is served by the model's own handler, whether `source` is or not."""
    with read_archive(source, ADDED) as members:
        files = wrap_members(source, members, {}, [], serving)
        manifest = _read_manifest(source, files)
        config = yaml.safe_load(files[manifest["model"]["configFile"]].read())
        manifest["model"]["handler"] = config[SECTION]["handler"]
        write_archive(target, {**files, MANIFEST: Member.of(json.dumps(manifest).encode())})


def read_config(source: Path, overrides: Mapping[str, object]) -> tuple[dict[str, Any], Settings]:
    """The model config and the settings that wrapping would give a TorchServe archive."""
    _check_exists(source)
    if sagemaker.is_archive(top_paths(source)):
        raise ServeTuneError(
            f"{source} looks like a SageMaker archive, which only its toolkit can serve. Wrap it "
            "with --set mode=observe, deploy it, and read its status."
        )
    with read_archive(source, ADDED) as members:
        files = wrap_members(source, members, overrides, [])
        name = _read_manifest(source, files)["model"]["configFile"]
        config = yaml.safe_load(files[name].read())
    return config, parse_settings(config[SECTION])


def wrap_members(
    source: Path,
    members: Mapping[str, Member],
    overrides: Mapping[str, object],
    notes: list[str],
    serving: Mapping[str, int] = {},
) -> dict[str, Member]:
    """The files of the self-tuning archive, given those of `source`. Adds to `notes`."""
    manifest = _read_manifest(source, members)
    model = manifest["model"]
    if model.get("configFile"):
        config_name = posixpath.normpath(str(model["configFile"]))
        if config_name not in members:
            raise ServeTuneError(
                f"{source}: the manifest names the config {config_name!r}, which is not in the "
                "archive. Make the archive again with torch-model-archiver --config-file."
            )
        code = [member.read for name, member in members.items() if name.endswith(".py")]
        config = ModelConfig(members[config_name].read(), f"{source}: {config_name}", code)
        notes += config.notes
    else:
        _check_unnamed_configs(source, members, "Archive that file with --config-file.")
        notes.append(_TIMEOUTS)
        # A file that the manifest does not name is the handler's own, and stays as it is.
        config_name = _CONFIG
        while config_name in members:
            config_name = f"servetune-{config_name}"
        config = ModelConfig(b"", config_name)

    section = config.section
    if not isinstance(section, Mapping):
        section = config.settings(section).model_dump(exclude_unset=True)
    if not _is_entry(model["handler"]):
        named = section.get("handler")
        if not isinstance(named, (str, type(None))):
            config.settings({"handler": named})
        if named not in (None, model["handler"]) and "handler" not in overrides:
            notes.append(
                f"{config.where(['handler'])}: servetune.handler is {named!r}, but the manifest's "
                f"{model['handler']!r} takes its place. To keep it, pass --set handler={named}."
            )
        section = {**section, "handler": model["handler"]}
    section = apply_overrides(section, overrides)
    handler = config.settings(section, overrides).handler
    if not handler or _is_entry(handler):
        raise ServeTuneError(
            f"{source}: servetune.handler does not name the model's own handler. "
            "Pass --set handler=FILE.py, or the name of a stock handler."
        )
    notes += _check_handler(source, handler, members, bool(model.get("requirementsFile")))

    model.update(handler=ENTRY, configFile=config_name)
    return {
        **members,
        MANIFEST: Member.of(json.dumps(manifest, indent=2).encode()),
        config_name: Member.of(config.with_keys(serving).with_section(section)),
        ENTRY: Member.of(ready_made_handler(ENTRY).read_bytes()),
    }


def _is_entry(handler: str) -> bool:
    return re.fullmatch(r"(.*/)?servetune_handler(\.py)?(:handle)?", handler) is not None


def _check_unnamed_configs(source: Path, members: Mapping[str, Member], remedy: str) -> None:
    for name, member in members.items():
        if re.fullmatch(r"[^/]+\.ya?ml", name):
            content = member.read()
            if found := re.search(rb"(?m)^(\xef\xbb\xbf)?%b *:" % SECTION.encode(), content):
                line = content.count(b"\n", 0, found.start()) + 1
                raise ServeTuneError(
                    f"{source}: {name}, line {line}: these settings would be ignored, since the "
                    f"manifest names no model config. {remedy}"
                )


def _check_handler(
    source: Path, handler: str, members: Mapping[str, Member], has_requirements: bool
) -> list[str]:
    """Look for the handler as TorchServe will. Returns a note if only the server can tell."""
    import ts  # Only here, so that `servetune doctor` starts without it.

    file = posixpath.basename(handler.partition(":")[0])
    module = file.removesuffix(".py")
    forms = re.escape(module.replace(".", "/")) + r"(/__init__)?\.(pyc?|([\w-]+\.)?so)"
    stock = Path(ts.__file__).parent / "torch_handler" / f"{handler}.py"
    if any(re.fullmatch(forms, name) for name in members) or os.path.isfile(stock):
        return []
    missing = f"{source}: the handler is {handler!r}, which is not in the archive"
    installable = has_requirements or "." in module
    if file == module and (installable or (module.isidentifier() and find_spec(module))):
        return [f"{missing}. It must be installed for the Python that runs TorchServe."]
    files = ", ".join(name for name in members if name.endswith(".py") and name != ENTRY)
    raise ServeTuneError(
        f"{missing}. Make the archive again with that file, or pass --set handler= with a stock "
        f"handler or one of its Python files: {files or 'none'}."
    )


def _check_exists(source: Path) -> None:
    if not source.exists():
        raise ServeTuneError(
            f"{source} does not exist. Name a .mar file, a .tar.gz file or a model folder."
        )


def check_paths(source: Path, target: Path) -> None:
    _check_exists(source)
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
        raise ServeTuneError(
            f"{source} has no {MANIFEST}, so it is no model archive. {remedy} "
            "For SageMaker, make a .tar.gz with your script in code/."
        )
    try:
        manifest = read_json(members[MANIFEST].read())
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
    **named: Path,
) -> None:
    """Run torch-model-archiver. `target`'s name decides the form.

    `handler` is a file, or a string for the manifest: a stock name, or `module:function` of one of
    `files`. A folder among `files` stands for its contents, as it does for the archiver.
    `named` has its options `serialized_file`, `model_file` and `requirements_file`.
    """
    form = {"mar": "zip-store", "tgz": "tgz", "folder": "no-archive"}[form_of(target)]
    options = {"model-name": name, "version": version, "archive-format": form}
    if isinstance(handler, Path) or os.path.isfile(handler):
        handler = os.path.abspath(handler)
    options |= {option.replace("_", "-"): str(path.absolute()) for option, path in named.items()}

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
            python_module("model_archiver.model_packaging")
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
