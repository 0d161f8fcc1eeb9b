"""The errors that ServeTune raises on purpose, and how any error is put into words."""

from __future__ import annotations

import contextlib
import difflib
import logging
import os
import traceback
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

_DISCREET = ContextVar("discreet", default=False)
_QUOTABLE = (  # errors that are raised with no tensor's values at hand
    "boto3.",
    "botocore.",
    "torch.AcceleratorError",
    "torch.OutOfMemoryError",
    "torch.onnx.",
    "torch._subclasses.fake_tensor.",
    "onnxruntime.capi.onnxruntime_pybind11_state.InvalidGraph",
    "onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented",
)


class ServeTuneError(Exception):
    """A fault that the user can mend. The message names the cause and the remedy."""


@dataclass(frozen=True)
class Refusal:
    """Why something is not tuned, and what the user can do about it."""

    kind: str
    """What is in the way: the `module`, its `export`, a `setting` or a `backend`."""
    what: str
    remedy: str
    where: str = ""
    """The call, the line of the model or the setting."""

    def __str__(self) -> str:
        return f"{self.what} {self.remedy}"


class Untunable(ServeTuneError):
    """The module cannot be tuned safely, and trying again would not change that."""

    def __init__(self, what: str, remedy: str, kind: str = "module", where: str = "") -> None:
        self.refusal = Refusal(kind, what, remedy, where)
        super().__init__(what, remedy)

    def __str__(self) -> str:
        return str(self.refusal)


NAME_A_PART = "Name a part of it that does not in servetune.modules."


def did_you_mean(word: object, choices: Iterable[str], cutoff: float = 0) -> str:
    """A question that names the nearest choice, if any is as like the word as `cutoff`."""
    nearest = difflib.get_close_matches(str(word), list(choices), n=1, cutoff=cutoff)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def one_line(error: BaseException, limit: int = 300) -> str:
    """The gist of any error, short enough for a status or a log line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, (ServeTuneError, Unreachable)):
        return " ".join(lines)[: 2 * limit]
    if _DISCREET.get() and _may_quote_input(error):
        return f"{type(error).__name__} at {place_of(error)}".removesuffix(" at ")[:limit]
    return f"{type(error).__name__}: {lines[0] if lines else ''}"[:limit]


@contextlib.contextmanager
def explained(failure: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns a library's error of these kinds, or of any, into a ServeTuneError."""
    caught = kinds or Exception
    try:
        yield
    except ServeTuneError:
        raise
    except caught as error:
        raise ServeTuneError(f"{failure} ({one_line(error)}). {remedy}") from error


@contextlib.contextmanager
def discreet() -> Iterator[None]:
    """For work on requests, where an error's text may quote one.

    Inside, `one_line` and ServeTune's logger give the type and the place of such an error instead.
    """
    token = _DISCREET.set(True)
    try:
        yield
    finally:
        _DISCREET.reset(token)


def _may_quote_input(error: BaseException) -> bool:
    if isinstance(error, ImportError) or (isinstance(error, OSError) and error.errno):
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_code.co_name == "forward" for frame, _ in frames)
    return not f"{type(error).__module__}.{type(error).__name__}".startswith(_QUOTABLE)


def place_of(error: BaseException) -> str:
    """The innermost line outside torch: the one that called the operator, not the operator's."""
    return place_among(traceback.walk_tb(error.__traceback__))


def place_among(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Likewise, of frames and their lines from the outermost on."""
    place = ""
    for frame, line in frames:
        if not frame.f_globals.get("__name__", "").startswith("torch."):
            code = frame.f_code
            place = f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}"
    return place


def _log_discreetly(record: logging.LogRecord) -> bool:
    if _DISCREET.get() and record.exc_info:
        chain: list[BaseException] = []
        error = record.exc_info[1]
        while error is not None and error not in chain:
            chain.append(error)
            error = error.__cause__ or error.__context__
        parts = ["".join([*traceback.format_tb(e.__traceback__), one_line(e)]) for e in chain]
        record.exc_info, record.exc_text = None, "\nwhich came of:\n".join(parts)
    return True


logging.getLogger("servetune").addFilter(_log_discreetly)


class UnknownModel(ServeTuneError):
    """The store has never heard of this model or version."""


class Conflict(ServeTuneError):
    """An operation that cannot be done in the model's present state."""


class StoreError(ServeTuneError):
    """The store cannot be used."""


class Damaged(StoreError):
    """A stored file is missing or does not match its checksum."""


class Unfamiliar(StoreError):
    """A stored document is whole, but another release wrote what this one does not know."""


class Unreachable(OSError):
    """An object store did not answer, or refused."""

    REMEDY = "Check the bucket, the credentials and AWS_ENDPOINT_URL."


class NotFollowed(ServeTuneError):
    """An order is in the store, but the workers have not carried it out in time."""
