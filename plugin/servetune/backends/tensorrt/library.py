"""Finding the installed TensorRT: `tensorrt` 10 or 11, else `tensorrt_rtx`."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from servetune.errors import Untunable, one_line

_CHOICE = "POLYGRAPHY_USE_TENSORRT_RTX"
_RTX = "tensorrt_rtx"


class _Library:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect a module's globals must not load it.
            raise AttributeError(name)
        return getattr(load_library(), name)


# Reach the library through `trt`, and annotate its objects with its types: that is how
# scripts/check_tensorrt.py holds each use against the releases that the tests cannot run.
if TYPE_CHECKING:
    import tensorrt as trt
else:
    trt = _Library()

__all__ = ["describe", "extra", "is_rtx", "load_library", "logger", "trt"]


@functools.cache
def load_library() -> Any:
    """The TensorRT module, with Polygraphy set to use the same one."""
    choice = os.environ.get(_CHOICE)
    names = ["tensorrt", _RTX] if choice is None else ["tensorrt" if choice == "0" else _RTX]
    faults = []
    for name in names:
        try:
            library = importlib.import_module(name)
        except (ImportError, OSError) as error:
            faults.append(f"{name}: {one_line(error)}")
            continue
        release: str = library.__version__
        if name != _RTX and int(release.split(".")[0]) < 10:
            faults.append(f"{name}: release {release} is older than 10")
            continue
        _bind_polygraphy(library)
        return library
    other = "" if choice is None else f", or unset {_CHOICE}, which rules out the other library"
    raise Untunable(
        f"TensorRT cannot be loaded ({'; '.join(faults)}).",
        f"Run pip install 'servetune[{extra('tensorrt')}]', "
        f"or 'servetune[{extra(_RTX)}]' for an RTX card{other}.",
        "backend",
    )


def extra(library: str) -> str:
    """The extra that installs a library for torch's CUDA. The bare names mean CUDA 13."""
    import torch

    major = (torch.version.cuda or "").partition(".")[0]
    return library.replace("_", "-") + (f"-cu{major}" if major in ("12", "13") else "")


def _bind_polygraphy(library: Any) -> None:
    """Each of its modules picks a library when imported, and ModelOpt may have imported some."""
    os.environ[_CHOICE] = str(int(library.__name__ == _RTX))
    for name, module in list(sys.modules.items()):
        if name == "polygraphy.config":
            vars(module)["USE_TENSORRT_RTX"] = library.__name__ == _RTX
        elif (
            name.startswith("polygraphy.")
            and type(vars(module).get("trt")).__name__ == "LazyModule"
        ):
            vars(module)["trt"] = sys.modules["polygraphy.mod"].lazy_import(library.__name__)


@functools.cache
def logger() -> trt.Logger:
    """TensorRT keeps the first logger that it is given, so it must outlive all."""
    return trt.Logger(trt.Logger.ERROR)


def is_rtx() -> bool:
    """Whether the library is TensorRT-RTX."""
    return load_library().__name__ == _RTX


def describe() -> str:
    """The library and its release, such as `tensorrt_rtx 1.4.0.76`."""
    library = load_library()
    return f"{library.__name__} {library.__version__}"
