"""Making a SageMaker `model.tar.gz` self-tuning, with none of its own files changed.

The toolkit's handler is only TorchServe's default, so a manifest can put ours in front of it. The
settings are no model config: TorchServe would take timeouts from one, and drop the endpoint's.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from servetune.errors import ServeTuneError
from servetune.hosts.torchserve.archive_forms import MANIFEST, Member
from servetune.hosts.torchserve.model_config import ModelConfig, apply_overrides
from servetune.store.baked import ADDED

SETTINGS = "MAR-INF/servetune.yaml"
_ENTRY = "servetune.hosts.sagemaker.handler"
_FOLDER = "MAR-INF/folder"
"""Holds the name of the archive's lone folder, which a copy of the served files would lack."""
_REQUIREMENTS = "code/requirements.txt"
_SIGNS = re.compile(r"code/[^/]+\.py|inference\.py|[^/]+\.pth?")


def is_archive(paths: Collection[str]) -> bool:
    """Whether these, each with its first folder, are the paths of a SageMaker archive."""
    below = [path.partition("/")[2] for path in paths]
    lone = len({path.partition("/")[0] for path in paths} - {"."}) == 1
    seen = [*paths, *below] if lone else paths
    if SETTINGS in seen:
        return True
    return MANIFEST not in (*paths, *below) and any(map(_SIGNS.fullmatch, seen))


def wrap_members(
    source: Path,
    members: Mapping[str, Member],
    overrides: Mapping[str, object],
    notes: list[str],
    baked: Mapping[str, Member] = {},
) -> dict[str, Member]:
    """The files of the self-tuning archive, given those of `source`. Adds to `notes`."""
    top, files = _model_folder(members)
    name = posixpath.join(top, SETTINGS)
    config = ModelConfig(files[SETTINGS].read() if SETTINGS in files else b"", f"{source}: {name}")
    section = config.section
    if not isinstance(section, Mapping):
        section = config.settings(section).model_dump(exclude_unset=True)
    section = apply_overrides(section, overrides)
    if config.settings(section, overrides).handler:
        raise ServeTuneError(
            f"{source} is a SageMaker archive, whose script the toolkit finds, so "
            "servetune.handler would be ignored. Leave it out, and name any script but "
            "inference.py in the endpoint's SAGEMAKER_PROGRAM."
        )

    if baked:
        files = {path: file for path, file in files.items() if path.split("/")[0] not in ADDED}
    manifest = {"runtime": "python", "model": {"handler": _ENTRY}}
    files |= {
        MANIFEST: Member.of(json.dumps(manifest, indent=2).encode()),
        SETTINGS: Member.of(config.with_section(section)),
        **({_FOLDER: Member.of(top.encode(errors="surrogateescape"))} if top else {}),
        **baked,
    }
    wrapped = {posixpath.join(top, path): file for path, file in files.items()}
    required = wrapped[_REQUIREMENTS].read() if _REQUIREMENTS in wrapped else b""
    if not re.search(rb"(?im)^[^#\n]*servetune", required):
        notes.append(
            f"{_REQUIREMENTS} does not name ServeTune, and without it the model will not load. "
            "Install it in the image, or add its git URL or its wheel to that file."
        )
    return wrapped


def _model_folder(members: Mapping[str, Member]) -> tuple[str, dict[str, Member]]:
    """Where `model_fn` is pointed, and the files there. TorchServe enters a lone folder."""
    tops = {path.partition("/")[:2] for path in members}
    top, slash = tops.pop()
    if slash and not tops and top != "MAR-INF":
        return top, {path.partition("/")[2]: file for path, file in members.items()}
    top = members[_FOLDER].read().decode(errors="surrogateescape") if _FOLDER in members else ""
    return (top if re.fullmatch(r"(?!\.\.?$)[^/\\\0]+", top) else ""), dict(members)
