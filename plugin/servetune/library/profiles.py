"""Profiles for an ONNX model: the user's, checked, or ones fitted to a calibration set."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from servetune.backends.interface import Backend
from servetune.backends.onnx.graph import TensorSpec
from servetune.errors import ServeTuneError
from servetune.traffic.fitting import fit_profiles
from servetune.traffic.profile import Profile, Shape
from servetune.tuning.calibration.sets import CalibrationSet

ShapeCounts = Sequence[tuple[Mapping[str, Shape], int]]


def profiles_to_try(
    backend: Backend,
    given: Sequence[Profile],
    sets: Sequence[CalibrationSet],
    inputs: Sequence[TensorSpec],
    notes: list[str],
) -> list[list[Profile]]:
    given = [given] if isinstance(given, Profile) else given
    if not backend.needs_profiles:
        if given:
            notes.append(f"{backend.name} takes every shape, so the profiles were not needed.")
        return []
    counts = [count for batches in sets for count in batches.shape_counts()]
    if counts and not given:
        return [fitted_profiles(counts, inputs, headroom=room) for room in (True, False)]
    checked = checked_profiles(given, inputs)
    if outside := sum(n for shapes, n in counts if not any(p.fits(shapes) for p in checked)):
        notes.append(f"{outside} of the batches fit no profile: the engine cannot run them.")
    return [checked]


def checked_profiles(profiles: Iterable[Profile], inputs: Sequence[TensorSpec]) -> list[Profile]:
    """The profiles under the model's input names. Raises unless each suits every input."""
    resolved = [profile.resolve([spec.name for spec in inputs]) for profile in profiles]
    for spec in inputs:
        dynamic = spec.shape is None or None in spec.shape
        takes = f"the model's input {spec.name!r} takes {spec.shape_text()}"
        if dynamic and not resolved:
            raise ServeTuneError(
                f"There is no profile, but {takes} and TensorRT must know its sizes. "
                "Give a profile (--profile), or calibration data to fit one to."
            )
        for number, profile in enumerate(resolved, 1):
            if dynamic and spec.name not in profile:
                raise ServeTuneError(f"Profile {number} lacks an input: {takes}. Add it.")
            for shape in profile.get(spec.name, ()):
                if not spec.admits(shape):
                    raise ServeTuneError(
                        f"Profile {number} has shape {shape} but {takes}. "
                        "Give every axis, and vary only those marked ?."
                    )
    return resolved


def fitted_profiles(
    counts: ShapeCounts, inputs: Sequence[TensorSpec], *, headroom: bool = True
) -> list[Profile]:
    """Profiles for these shapes that keep the model's fixed axes fixed.

    Without `headroom`, no axis leaves the sizes that were seen.
    """
    limits = {}
    for spec in inputs:
        seen = np.array([shapes[spec.name] for shapes, _ in counts], np.int64)
        free = [headroom and size is None for size in spec.shape or [None] * seen.shape[1]]
        limits[spec.name] = (
            np.where(free, 0, seen.min(axis=0)),
            np.where(free, np.iinfo(np.int64).max, seen.max(axis=0)),
        )
    clipped = (
        Profile({n: [np.clip(s, *limits[n]).tolist() for s in profile[n]] for n in limits})
        for profile in fit_profiles(counts)
    )
    return list(dict.fromkeys(clipped))
