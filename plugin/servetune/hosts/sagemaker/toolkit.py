"""The toolkit's handler, and where it keeps the user's model. All knowledge of it is here."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from servetune.hosting import Host
from servetune.hosts.sagemaker.archives import SETTINGS
from servetune.hosts.torchserve import user_handler
from servetune.hosts.torchserve.config_file import ConfigFile
from servetune.hosts.torchserve.user_handler import UserHandler
from servetune.model.discovery import end_training
from servetune.policy import Job
from servetune.settings import Settings

_SERVICE = "sagemaker_pytorch_serving_container.handler_service"
_SCRIPT = "SAGEMAKER_PROGRAM"


def start_toolkit(context: Any) -> tuple[UserHandler, Host]:
    """Start what would serve an archive with no manifest. An image may have its own service."""
    service = user_handler.default_handler() or _SERVICE
    if "/" in service:  # as TorchServe does for a handler that it names itself
        sys.path.insert(0, os.path.dirname(service.partition(":")[0]))
    handler = user_handler.start_handler(service, context)
    host = user_handler.host_of(context, _roots(handler))
    folder = Path(context.system_properties["model_dir"]).absolute()

    def settings() -> Settings:
        config = ConfigFile((folder / SETTINGS).read_bytes(), SETTINGS)
        return config.settings(config.section)

    code = (folder / "code").resolve()
    data = {
        "service": service,
        "script": os.environ.get(_SCRIPT),
        "code": [entry for entry in sys.path if Path(entry).resolve() == code],
    }
    loader = host.loader.but(function=f"{__name__}:load", data=host.loader.data | data)
    return handler, host._replace(settings=settings, loader=loader)


def load(job: Job, folder: Path) -> list[object]:
    """The builder's loader: the toolkit runs the user's `model_fn` again, from the copy."""
    data = job.loader.data
    sys.path[:] = [str(folder / "code") if entry in data["code"] else entry for entry in sys.path]
    if data["script"]:  # a Ray node has not the endpoint's environment
        os.environ[_SCRIPT] = data["script"]
    context = user_handler.builder_context(job, folder)
    roots = _roots(user_handler.start_handler(data["service"], context))
    end_training(roots)
    return roots


def _roots(handler: UserHandler) -> list[object]:
    """What `model_fn` returned, under the name `model`, and the globals of the user's script."""
    transformer = getattr(getattr(handler.handle, "__self__", None), "_service", None)
    if transformer is None or not hasattr(transformer, "_model"):
        return handler.roots
    script = sys.modules.get(transformer._environment.module_name)
    return [SimpleNamespace(model=transformer._model), *([script] if script else [])]
