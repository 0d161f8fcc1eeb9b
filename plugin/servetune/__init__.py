"""ServeTune makes a model that TorchServe serves faster, from its own traffic.

The names here are its builder as a library. Each is imported on first use, so that importing the
package costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from servetune.backends.options import BuildOptions
    from servetune.errors import ServeTuneError
    from servetune.library.build import BuildResult, build_engine
    from servetune.settings import GateSettings
    from servetune.traffic.fitting import fit_profiles
    from servetune.traffic.profile import Profile
    from servetune.tuning.calibration.cache import read_calibration_cache, write_calibration_cache
    from servetune.tuning.calibration.conform import CalibrationLimits
    from servetune.tuning.calibration.scales import collect_ranges
    from servetune.tuning.calibration.sets import CalibrationSet

__all__ = [
    "BuildOptions",
    "BuildResult",
    "CalibrationLimits",
    "CalibrationSet",
    "GateSettings",
    "Profile",
    "ServeTuneError",
    "build_engine",
    "collect_ranges",
    "fit_profiles",
    "read_calibration_cache",
    "write_calibration_cache",
]

_MODULES = {
    "BuildOptions": "backends.options",
    "BuildResult": "library.build",
    "CalibrationLimits": "tuning.calibration.conform",
    "CalibrationSet": "tuning.calibration.sets",
    "GateSettings": "settings",
    "Profile": "traffic.profile",
    "ServeTuneError": "errors",
    "build_engine": "library.build",
    "collect_ranges": "tuning.calibration.scales",
    "fit_profiles": "traffic.fitting",
    "read_calibration_cache": "tuning.calibration.cache",
    "write_calibration_cache": "tuning.calibration.cache",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
