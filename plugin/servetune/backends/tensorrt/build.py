"""Build a TensorRT engine from an ONNX graph, through Polygraphy."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from servetune.backends.files import replacing
from servetune.backends.options import BuildOptions
from servetune.backends.tensorrt.library import describe, is_rtx, load_library, logger, trt
from servetune.errors import ServeTuneError, one_line
from servetune.traffic.profile import Profile

log = logging.getLogger(__name__)
_Member = TypeVar("_Member")

_NEEDS_GPU = (
    "It needs a working GPU for this. Build on one, or with tensorrt-rtx 1.7 or later, "
    "which builds INT8 and FP8 without."
)
# What to do, by a phrase in TensorRT's report. The first that fits is given.
_REMEDIES = {
    "workspace limit": "Allow a larger workspace.",
    "hw-specific datatypes": "Leave out the architectures that lack this precision.",
    "cudnn_impl": "It has no convolution in this precision: choose another, or a later release.",
    "generateforcurrent": _NEEDS_GPU,
    "cuda initialization": _NEEDS_GPU,
    "": "Check the profiles against the model's inputs, or try another precision.",
}


def build_plan(
    source: Path, target: Path, profiles: Sequence[Profile], options: BuildOptions
) -> None:
    """Write the engine of `source`, whose types decide the precision, to `target`.

    `tensorrt` builds for the current CUDA device. TensorRT-RTX needs none: it builds for
    `options.architectures`, by default for Ampere and later, and compiles kernels on loading.
    """
    load_library()
    from polygraphy.backend.trt import engine_bytes_from_network, network_from_onnx_path

    network: trt.INetworkDefinition
    with _explained(source):
        builder, network, parser = network_from_onnx_path(str(source), strongly_typed=True)
        names = [network.get_input(index).name for index in range(network.num_inputs)]
        config = _config(builder, network, [p.resolve(names) for p in profiles], options)
        # The config does not own its cache, which must outlive the build.
        cache = _attach_timing_cache(config, options.timing_cache) if options.timing_cache else None
        plan = engine_bytes_from_network((builder, network, parser), config)
    with replacing(target) as draft:
        draft.write_bytes(plan)
    if options.timing_cache and cache:
        _save_timing_cache(cache, options.timing_cache)


def check_options(options: BuildOptions) -> None:
    """Raise if the installed TensorRT lacks one of the options."""
    _compatibility(options)
    _capabilities(options)
    if options.timing_cache and not has_timing_cache():
        raise ServeTuneError(f"{describe()} has no timing cache. Leave that option out.")
    if options.tf32 is not None and not hasattr(trt.BuilderFlag, "TF32"):
        raise ServeTuneError(f"{describe()} has no TF32 switch. Leave that option out.")


def has_timing_cache() -> bool:
    """Whether the library keeps timings. TensorRT-RTX times nothing, and is dropping the calls."""
    return hasattr(trt.IBuilderConfig, "create_timing_cache")


def can_avoid_tf32() -> bool:
    """Whether the library has the switch, and obeys it."""
    if not hasattr(trt.BuilderFlag, "TF32"):
        return False
    config = trt.Builder(logger()).create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    return not config.get_flag(trt.BuilderFlag.TF32)


def _config(
    builder: trt.Builder,
    network: trt.INetworkDefinition,
    profiles: list[Profile],
    options: BuildOptions,
) -> trt.IBuilderConfig:
    from polygraphy.backend.trt import CreateConfig

    check_options(options)
    pools = {} if options.workspace is None else {trt.MemoryPoolType.WORKSPACE: options.workspace}
    config: trt.IBuilderConfig = CreateConfig(
        profiles=[profile.to_polygraphy() for profile in profiles] or None,
        memory_pool_limits=pools,
        builder_optimization_level=options.optimization_level,
        hardware_compatibility_level=_compatibility(options),
        # TensorRT's own default. Polygraphy's, DETAILED, describes every layer on every call.
        profiling_verbosity=trt.ProfilingVerbosity.LAYER_NAMES_ONLY,
    )(builder, network)
    # Without it, a context of one small shape asks for the scratch memory of the profile's largest.
    if hasattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10"):
        config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    # Polygraphy clears this flag, which TensorRT itself sets.
    if hasattr(trt.BuilderFlag, "TF32"):
        (config.clear_flag if options.tf32 is False else config.set_flag)(trt.BuilderFlag.TF32)
        if options.tf32 is False and config.get_flag(trt.BuilderFlag.TF32):
            raise ServeTuneError(f"{describe()} cannot turn TF32 off. Leave that option out.")
    if _compatibility(options) not in (None, getattr(config, "hardware_compatibility_level", None)):
        raise ServeTuneError(f"{describe()} ignores hardware compatibility. Leave that option out.")
    if is_rtx() and (capabilities := _capabilities(options)):
        config.num_compute_capabilities = len(capabilities)
        for index, capability in enumerate(capabilities):
            if not config.set_compute_capability(capability, index):
                name = options.architectures[index]
                raise ServeTuneError(f"{describe()} refuses architecture {name}. Leave it out.")
    return config


def _member(members: Mapping[str, _Member], name: str, subject: str) -> _Member:
    if (key := name.strip().upper().replace("-", "_")) not in members:
        raise ServeTuneError(
            f"The {subject} is {name.lower()} but {describe()} has only "
            f"{', '.join(members).lower()}. Choose from those."
        )
    return members[key]


def _compatibility(options: BuildOptions) -> object:
    if options.hardware_compatibility is None:
        return None
    if not hasattr(trt, "HardwareCompatibilityLevel"):
        raise ServeTuneError(f"{describe()} has no hardware compatibility levels. Give none.")
    levels = trt.HardwareCompatibilityLevel.__members__
    return _member(levels, options.hardware_compatibility, "hardware compatibility level")


def _capabilities(options: BuildOptions) -> list[Any]:
    if not options.architectures:
        return []
    if not is_rtx():
        raise ServeTuneError(
            f"Architectures were given, but {describe()} builds only for the GPU that it runs on. "
            "Build on that GPU, or install tensorrt-rtx and set POLYGRAPHY_USE_TENSORRT_RTX=1."
        )
    members = trt.ComputeCapability.__members__
    known = {name: value for name, value in members.items() if value != trt.ComputeCapability.NONE}
    return [_member(known, name, "architecture") for name in options.architectures]


def _attach_timing_cache(config: trt.IBuilderConfig, path: Path) -> trt.ITimingCache | None:
    with contextlib.suppress(FileNotFoundError):
        cache = config.create_timing_cache(path.read_bytes())
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            return cache
        log.warning("%s is damaged or from another TensorRT or GPU; starting a new one.", path)
    cache = config.create_timing_cache(b"")
    if cache is not None:
        config.set_timing_cache(cache, ignore_mismatch=False)
    return cache


def _save_timing_cache(cache: trt.ITimingCache, path: Path) -> None:
    try:
        with replacing(path) as draft:
            draft.write_bytes(cache.serialize())
    except OSError as error:
        log.warning("The timing cache %s was not saved: %s", path, one_line(error))


@contextlib.contextmanager
def _explained(source: Path) -> Iterator[None]:
    """Turn a failure into an error with TensorRT's own reason, which goes only to its log."""
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    errors = _Errors()
    before = G_LOGGER.use_python_logging_system, G_LOGGER.colors
    G_LOGGER.use_python_logging_system, G_LOGGER.colors = True, False
    G_LOGGER.python_logger = logging.Logger("polygraphy")
    G_LOGGER.python_logger.addHandler(errors)
    try:
        yield
    except (PolygraphyException, TypeError) as error:  # TypeError: no Builder could be made.
        reason = " ".join(" ".join(errors.messages[-3:]).split())[:600] or one_line(error)
        remedy = next(remedy for sign, remedy in _REMEDIES.items() if sign in reason.lower())
        raise ServeTuneError(
            f"{describe()} cannot build {source.name}. {remedy} It reports: {reason}"
        ) from None
    finally:
        G_LOGGER.use_python_logging_system, G_LOGGER.colors = before


class _Errors(logging.Handler):
    """Keeps Polygraphy's errors, and passes everything on to this module's log as detail."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        log.debug("%s", record.getMessage())
        if record.levelno >= logging.ERROR:
            self.messages.append(re.sub(r"^\W*\[[E!]\]", "", record.getMessage()))
