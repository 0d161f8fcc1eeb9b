"""The builder's copy of the module that `tune` was given."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from servetune.errors import Untunable, explained
from servetune.hosting import Loader, Read
from servetune.hosts.inprocess.pickling import Pickled, register_classes, unpickled
from servetune.hosts.inprocess.scripts import scripts
from servetune.model import structure
from servetune.model.answers import load_metric, metric_names
from servetune.policy import Job
from servetune.settings import GateSettings

ROOT = "module"
"""The name that the tuned module has in signatures."""

_GIVE_LOAD = "Pass load=, a function with no arguments that makes the same module again."
_MEND_LOAD = "Have load make the module from files or a seed, and refer to no live object."


class Copy(Pickled):
    """What `receive` reads."""

    def __init__(
        self,
        module: nn.Module,
        load: Callable[[], nn.Module] | None,
        reads: Sequence[Read],
        gate: GateSettings,
    ) -> None:
        own, metric = scripts(module), load_metric(gate)
        failure = ("load", _MEND_LOAD) if load else ("The module", _GIVE_LOAD)
        with explained(f"{failure[0]} cannot be copied for the builder", failure[1]):
            super().__init__((load or module, metric), own, {id(read.value) for read in reads})
        data = {
            "load": load is not None,
            "training": getattr(module, "training", False),
            "folder": os.getcwd(),
            "scripts": [script.__name__ for script in own],
            "dtype": structure.dtype_name(torch.get_default_dtype()),
        }
        with contextlib.suppress(RuntimeError):  # it was set for each backend
            data["matmul"] = torch.get_float32_matmul_precision()
        self.loader = Loader(function=f"{__name__}:receive", data=data)


def receive(job: Job, folder: Path) -> list[object]:
    """The builder's loader. `load` runs in the program's working folder."""
    data = job.loader.data
    with contextlib.suppress(OSError):
        os.chdir(data["folder"])
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, job.python_path), *sys.path])
    torch.set_default_dtype(getattr(torch, data["dtype"]))
    torch.set_float32_matmul_precision(data.get("matmul", "highest"))
    for name in () if data["load"] else data["scripts"]:
        sys.modules.setdefault(name, ModuleType(name))  # so that nothing runs it again
    module, metric = unpickled(_MEND_LOAD if data["load"] else _GIVE_LOAD)
    if job.settings.gate.metric:
        home, function = metric_names(job.settings.gate.metric)
        setattr(sys.modules.setdefault(home, ModuleType(home)), function, metric)
    if data["load"]:
        module = module()
        if not isinstance(module, nn.Module):
            raise Untunable(
                f"load returns a {type(module).__name__}.", "Have it return the module."
            )
        if getattr(module, "training", False) and not data["training"]:
            module.eval()
        if job.settings.modules is None:
            module.to(job.device)
    else:
        register_classes(module)
    os.chdir(folder)
    return [{ROOT: module}]
