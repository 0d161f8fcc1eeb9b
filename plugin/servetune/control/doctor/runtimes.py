"""Checks that load native libraries. They run as a child process, so that a crash is a finding.

`python -m servetune.control.doctor.runtimes MODULE [ARGUMENT]` prints a line of JSON for each
finding of the module's `check`. PyTorch's is here, and each backend has its own.
"""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

from servetune import versions
from servetune.backends.finding import REINSTALL, Finding

SUBJECT, REMEDY = "PyTorch", f"{REINSTALL}: torch onnxscript."
NO_GPU = Finding("GPU", "ok", "none, so models are tuned for the CPU")


def check() -> Iterator[Finding]:
    """PyTorch and its exporter, then the GPU."""
    import torch

    importlib.import_module("onnxscript")
    found = f"torch {torch.__version__}"
    if versions.release(torch) < versions.OLDEST_TORCH:
        oldest = versions.dotted(versions.OLDEST_TORCH)
        yield Finding(SUBJECT, "fault", found, f"Run: pip install 'torch>={oldest}'")
    elif versions.traces():
        lack = "exports by tracing, which refuses a few more modules and fixes more of their axes"
        newer = versions.dotted(versions.EXPORTING_TORCH)
        remedy = f"The status says where that happens. For such a model, try torch {newer}."
        yield Finding(SUBJECT, "warning", f"{found} {lack}", remedy)
    else:
        yield Finding(SUBJECT, "ok", found)

    if torch.cuda.is_available():
        names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
        yield Finding("GPU", "ok", ", ".join(names))
        if importlib.util.find_spec("nvgpu") is None:
            remedy = "Set disable_system_metrics=true in config.properties, or: pip install nvgpu"
            yield Finding("GPU metrics", "warning", "TorchServe's need nvgpu", remedy)
    elif card := _listed_gpu():
        remedy = (
            f"Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}."
            if torch.version.cuda
            else "Install a CUDA build of PyTorch: see pytorch.org/get-started."
        )
        yield Finding("GPU", "warning", f"{card} is there, but {found} cannot use it", remedy)
    else:
        yield NO_GPU


def _listed_gpu() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return listed.split(" (UUID")[0].strip() if listed.startswith("GPU") else None


if __name__ == "__main__":
    for finding in importlib.import_module(sys.argv[1]).check(*sys.argv[2:]):
        print(f"\n{json.dumps(finding._asdict())}", flush=True)
    os._exit(0)  # a handler's own threads must not keep it alive
