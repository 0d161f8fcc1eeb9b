"""TensorRT calibration caches: a header, then one `tensor: scale` a line, the scale in hex."""

from __future__ import annotations

import math
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path

from servetune.backends.files import replacing
from servetune.backends.onnx.graph import Ranges
from servetune.backends.onnx.weights import has_range
from servetune.errors import ServeTuneError, explained

_INT8_MAX = 127
_HEADER = re.compile(r"TRT-\d+-\w+", re.IGNORECASE)
_ENTRY = re.compile(r"(.+?)\s*:\s*(?:0x)?([0-9a-f]{8}|0)", re.IGNORECASE)


def read_calibration_cache(path: str | os.PathLike[str]) -> dict[str, float]:
    """The INT8 scale of each tensor in the cache."""
    remedy = "Give a TensorRT calibration cache."
    with explained(f"{path} cannot be read", remedy, OSError, UnicodeDecodeError):
        raw = Path(path).read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    lines = [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    if len(lines) < 2 or not _HEADER.fullmatch(lines[0][1]):
        raise ServeTuneError(
            f"{path} is not a calibration cache, which has a line such as "
            "TRT-100800-EntropyCalibration2 and then scales. Calibrate again to write one."
        )
    scales = {}
    for number, line in lines[1:]:
        entry = _ENTRY.fullmatch(line)
        scale = struct.unpack("!f", bytes.fromhex(entry[2].zfill(8)))[0] if entry else math.nan
        if not entry or not scale >= 0:
            raise ServeTuneError(
                f"{path}, line {number}, is {line[:80]!r} but should be a tensor and a positive "
                "scale in 8 hex digits, such as 'input: 3c010a14'. Mend it, or calibrate again."
            )
        if math.isfinite(scale):  # TensorRT writes infinity for an attention mask.
            scales[entry[1]] = scale
    return scales


def write_calibration_cache(path: str | os.PathLike[str], scales: Mapping[str, float]) -> None:
    """Write a cache that TensorRT 10 and ModelOpt read."""
    # The header names the calibrator that TensorRT will accept the file for: the usual one.
    lines = ["TRT-100800-EntropyCalibration2"]
    for name, scale in scales.items():
        if not 0 <= scale < 3.4e38 or [name.strip()] != name.splitlines():
            raise ServeTuneError(
                f"Tensor {name!r} has scale {scale}, but a cache holds names of one line and "
                "finite scales of at least 0. Leave it out."
            )
        lines.append(f"{name}: {struct.pack('!f', scale).hex()}")
    with replacing(Path(path)) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")


def scales_from_ranges(ranges: Ranges) -> dict[str, float]:
    """Symmetric INT8 scales. Masks have none."""
    return {
        name: max(map(abs, ends)) / _INT8_MAX
        for name, ends in ranges.items()
        if has_range(ranges, name)
    }


def ranges_from_scales(scales: Mapping[str, float]) -> dict[str, tuple[float, float]]:
    """The symmetric ranges that the scales cover."""
    return {name: (-scale * _INT8_MAX, scale * _INT8_MAX) for name, scale in scales.items()}
