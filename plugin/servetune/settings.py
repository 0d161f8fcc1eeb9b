"""The `servetune:` section of `model-config.yaml`."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails
from typing_extensions import TypeAlias

from servetune.backends import DEVICES
from servetune.data import digest
from servetune.errors import ServeTuneError, did_you_mean
from servetune.quantities import Amount, Count, Seconds, Share, Size

SECTION = "servetune"
_METRIC, _STORE, _RAY = r"^[\w./-]+:\w+$", r"^(/|~/|(?i:s3)://[^/])", r"^ray://\S+$"
_EXPECTED = {
    _METRIC: "a file and a function, such as metrics.py:loss",
    _STORE: "a folder's absolute path, or s3://BUCKET/PREFIX",
    _RAY: "a Ray cluster such as ray://head:10001; leave it out to build locally",
}


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    """`auto`, one item, or items with commas between them, as well as a list."""
    items = re.split(r"[,\s]+", value.strip()) if isinstance(value, str) else value
    if isinstance(items, (list, tuple)):
        if not items:
            raise ValueError("expected at least one entry, or auto")
        if [_word(item) for item in items] == ["auto"]:
            return None
    return items


Word = BeforeValidator(_word)
Precision = Annotated[Literal["fp32", "fp16", "bf16", "int8", "fp8"], Word]
Backend: TypeAlias = Annotated[Literal[tuple(DEVICES)], Word]  # type: ignore[valid-type]
Kind = Annotated[Literal["scores", "labels", "embedding", "values", "exact"], Word]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class GateSettings(_Section):
    """How far an engine's answers may be from the original's."""

    max_accuracy_loss: Amount = 1.0
    min_agreement: Share = 0.95
    max_probability_shift: Share = 0.05
    min_cosine: Share = 0.99
    min_row_cosine: Share = 0.9
    min_neighbours: Share = 0.97
    max_error: Amount = 0.05
    min_equal: Share = 0.99
    min_same_sequences: Share = 0.9
    outputs: dict[str, Kind] = {}
    metric: Annotated[str, Field(pattern=_METRIC)] | None = None
    max_metric: Amount = 0.01


class Settings(_Section):
    """Every setting, with its default. docs/settings.md explains them."""

    handler: str | None = None
    modules: Annotated[tuple[str, ...] | None, BeforeValidator(_listed)] = None
    mode: Annotated[Literal["auto", "observe", "frozen"], Word] = "auto"
    store: Annotated[str, Field(pattern=_STORE)] | None = None
    threads: Annotated[Count, Field(le=1024)] | None = None

    min_samples: Count = 300
    max_samples: Count = 4096
    max_sample_bytes: Size = ByteSize(10**9)
    max_sample_age: Annotated[Seconds, Field(gt=0)] = 7 * 86400

    backends: Annotated[tuple[Backend, ...] | None, BeforeValidator(_listed)] = None
    precisions: Annotated[tuple[Precision, ...] | None, BeforeValidator(_listed)] = None
    calibration: Annotated[Literal["auto", "max", "entropy", "percentile"], Word] = "auto"
    min_speedup: Amount = 1.1
    max_profiles: Annotated[Count, Field(le=32)] = 4
    engine_memory: Size = ByteSize(2 * 10**9)
    padding_unused: bool = False
    close_calls: Share = 0.03
    gate: GateSettings = GateSettings()

    builder: Annotated[str, Field(pattern=_RAY)] | None = None
    builder_resources: dict[str, Amount] = {}
    build_timeout: Annotated[Seconds, Field(gt=0)] = 3600
    build_threads: Count | None = None
    build_memory: Size | None = None
    search_time: Seconds = 600

    cooldown: Seconds = 600
    drift_window: Annotated[Count, Field(ge=50)] = 1000
    shadow_share: Share = 0.02
    shadow_budget: Share = 0.02
    disk_budget: Size = ByteSize(10**10)

    def gated_under(self) -> str:
        """A digest of the settings that decide whether an engine may serve.

        Values, not the set of keys, go into it: a later release may add a setting without
        orphaning stored engines.
        """
        gate = self.gate.model_dump_json(exclude_defaults=True)
        return digest(gate, sorted(self.precisions or ()), self.padding_unused, self.min_speedup)


def parse_settings(
    section: object, where: Callable[[Sequence[str]], str] | None = None
) -> Settings:
    """Check the value of the `servetune:` key. Raises ServeTuneError, naming every fault.

    `where` says where the setting at a path was written.
    """

    def refuse(*faults: tuple[Sequence[str], str]) -> ServeTuneError:
        lines = (f"{where(path)}: {fault}" if where else fault for path, fault in faults)
        return ServeTuneError("\n".join(lines))

    if section is None:
        return Settings()
    if not isinstance(section, Mapping):
        fault = (
            f"servetune: is {_shown(section)} but should hold settings. Put one 'key: value' on "
            "each line below it, indented, with a plain space after the colon."
        )
        raise refuse(([], fault))
    try:
        settings = Settings.model_validate(dict(section))
    except ValidationError as error:
        raise refuse(*((_path(fault), _explain(fault)) for fault in error.errors())) from None
    if settings.min_samples > settings.max_samples:
        fault = (
            f"servetune.min_samples is {settings.min_samples} but at most {settings.max_samples} "
            "rows are kept. Lower it, or raise max_samples."
        )
        raise refuse((["min_samples" if "min_samples" in section else "max_samples"], fault))
    for name in settings.builder_resources:
        if "_" in name and name in Settings.model_fields:
            fault = f"servetune.builder_resources holds the setting {name}. Indent it less."
            raise refuse((["builder_resources", name], fault))
    return settings


def _shown(value: object) -> str:
    return repr(value) if isinstance(value, str) else reprlib.repr(value)


def _path(fault: ErrorDetails) -> list[str]:
    return [str(part) for part in fault["loc"] if not isinstance(part, int)]


def _explain(fault: ErrorDetails) -> str:
    path = _path(fault)
    subject = ".".join(["servetune", *path])
    if fault["type"] == "extra_forbidden":
        gate = list(GateSettings.model_fields)
        known = gate if len(path) > 1 else [*Settings.model_fields, *(f"gate.{k}" for k in gate)]
        subject = subject if subject.isprintable() else repr(subject)
        if len(path) > 1 and path[-1] in Settings.model_fields:
            return f"{subject} is not a setting of the gate. Indent it as far as 'gate:'."
        return f"{subject} is not a setting. {did_you_mean(path[-1].lower(), known)}"
    found = f"{subject} is {_shown(fault['input'])}"
    if fault["type"] == "literal_error":
        choices = re.findall(r"'([^']+)'", str(fault["ctx"]["expected"]))
        hint = did_you_mean(_shown(fault["input"]).strip("'").lower(), choices)
        return f"{found} but should be one of {', '.join(choices)}. {hint}"
    if fault["type"].startswith("byte_size"):
        return f"{found}: expected a size such as 500MB or 2GB."
    if fault["type"] == "string_pattern_mismatch":
        return f"{found}: expected {_EXPECTED[fault['ctx']['pattern']]}."
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{found}: {reason}."
