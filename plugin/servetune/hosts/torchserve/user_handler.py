"""The user's own handler, loaded by TorchServe's own loader. All knowledge of it is here."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import psutil
import ts
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.model_loader import TsModelLoader
from ts.model_server import load_properties
from ts.service import Service

from servetune.errors import ServeTuneError
from servetune.hosting import Host, Loader
from servetune.hosts.torchserve.config_file import misplaced_handler, worker_settings
from servetune.policy import Job
from servetune.settings import SECTION

_STARTUP_TIMEOUT = 120  # TorchServe's default


class UserHandler(NamedTuple):
    handle: Callable[[Any, Any], Any]
    source: ModuleType

    @property
    def roots(self) -> list[object]:
        """Where its modules are to be looked for."""
        instance = getattr(self.handle, "__self__", None)
        home = sys.modules.get(getattr(self.handle, "__module__", ""), self.source)
        return [root for root in (instance, self.source, home) if root is not None]

    @property
    def describes_itself(self) -> bool:
        """Whether its author wrote a `describe_handle`, which the stock handlers leave empty."""
        method = getattr(getattr(self.handle, "__self__", None), "describe_handle", None)
        return method is not None and not method.__module__.startswith("ts.")


def start_handler(name: object, context: Any) -> UserHandler:
    """Import a handler (a file, `file:function` or a stock name) and run its `initialize`."""
    if not isinstance(name, str):  # The tuner reports the slip, and the model is served untuned.
        name = misplaced_handler(Path(context.system_properties["model_dir"])) or name
    if not isinstance(name, str) or not name or "servetune_handler" in name:
        raise ServeTuneError(
            f"servetune.handler is {name!r} in the model's config but should name your own "
            "handler. Add 'handler: my_handler.py' under 'servetune:' in the --config-file, or "
            "use 'servetune wrap'."
        )
    loader = TsModelLoader()
    try:
        source, function = loader._load_handler_file(name)
    except ImportError as error:
        try:
            source, function = loader._load_default_handler(name), None
        except ImportError as stock_error:
            is_stock = not (stock_error.name or "").startswith("ts.torch_handler")
            raise (stock_error if is_stock else error) from None
    if hasattr(source, function or "handle"):
        handle, initialize = loader._get_function_entry_point(source, function or "handle")
    else:
        handle, initialize = loader._get_class_entry_point(source)
    initialize(context)
    return UserHandler(handle, source)


def default_handler() -> str | None:
    """What this worker's server gives an archive that names no handler.

    A worker is not told, so this reads the config.properties that its parent was started with.
    """
    server = psutil.Process(os.getppid())
    words = server.cmdline()
    if "org.pytorch.serve.ModelServer" not in words or "-f" not in words:
        return None
    properties = load_properties(str(Path(server.cwd(), words[words.index("-f") + 1])))
    overridden = properties.get("enable_envvars_config", "").lower() == "true"
    named = os.environ.get("TS_DEFAULT_SERVICE_HANDLER") if overridden else None
    return named or properties.get("default_service_handler")


def host_of(context: Any, roots: Sequence[object]) -> Host:
    config, properties = context.model_yaml_config or {}, context.system_properties
    folder, timeout = Path(properties["model_dir"]).absolute(), config.get("startupTimeout")
    loader = Loader(
        function=f"{__name__}:load",
        data={name: properties.get(name) for name in ("gpu_id", "batch_size")},
        patience=timeout if isinstance(timeout, int) and timeout > 0 else _STARTUP_TIMEOUT,
    )
    version = str((context.manifest or {}).get("model", {}).get("modelVersion", "1.0"))
    settings = partial(worker_settings, folder, config.get(SECTION))
    return Host(context.model_name, version, folder, roots, settings, loader, serial=True)


def load(job: Job, folder: Path) -> list[object]:
    """The builder's loader: it runs the user's `initialize` again."""
    return start_handler(job.settings.handler, builder_context(job, folder)).roots


def builder_context(job: Job, folder: Path) -> Any:
    data = job.loader.data or job.model_extra or {}
    gpu_id = data["gpu_id"]
    if job.archive:
        gpu_id = None if job.device == "cpu" else 0
    return fresh_context(job.model, folder, gpu_id, data["batch_size"])


def fresh_context(name: str, model_dir: Path, gpu_id: int | None, batch_size: int | None) -> Any:
    """A context like the one that a worker starts with, its config read anew."""
    manifest_file = model_dir / "MAR-INF" / "MANIFEST.json"
    manifest = json.loads(manifest_file.read_text()) if manifest_file.is_file() else None
    metrics = MetricsCacheYamlImpl(str(Path(ts.__file__).parent / "configs" / "metrics.yaml"))
    metrics.initialize_cache()
    metrics.model_name = name
    metrics.set_request_ids("servetune-builder")
    service = Service(name, str(model_dir), manifest, None, gpu_id, batch_size, True, metrics)
    return service.context
