"""ServeTune makes a served model faster, from its own traffic.

`tune` does it in any program, and the other names are its builder as a library. Each is imported on
first use, so that importing the package costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from servetune.backends.options import BuildOptions as BuildOptions
    from servetune.errors import ServeTuneError as ServeTuneError
    from servetune.hosts.inprocess.tuning import tune as tune
    from servetune.library.build import BuildResult as BuildResult
    from servetune.library.build import build_engine as build_engine
    from servetune.settings import GateSettings as GateSettings
    from servetune.traffic.fitting import fit_profiles as fit_profiles
    from servetune.traffic.profile import Profile as Profile
    from servetune.tuning.calibration.cache import read_calibration_cache as read_calibration_cache
    from servetune.tuning.calibration.cache import (
        write_calibration_cache as write_calibration_cache,
    )
    from servetune.tuning.calibration.conform import CalibrationLimits as CalibrationLimits
    from servetune.tuning.calibration.scales import collect_ranges as collect_ranges
    from servetune.tuning.calibration.sets import CalibrationSet as CalibrationSet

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
    "tune": "hosts.inprocess.tuning",
    "write_calibration_cache": "tuning.calibration.cache",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
