"""The one interface through which every engine is run."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from servetune.traffic.layout import Shapes

if TYPE_CHECKING:
    import numpy as np
    import torch

Limits = Sequence[tuple[float, float]]
"""The lowest and the highest value allowed in each input."""
Then = Callable[[list["torch.Tensor"]], Any]


class Declined(Exception):
    """The engine should not answer this call. The first argument is the reason, for counting."""


class CpuEngine(Protocol):
    """What a CPU's backend loads. It needs no torch, and any thread may call it."""

    input_names: Sequence[str]
    output_names: Sequence[str]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The inputs may have any strides. The outputs belong to the caller."""


class Runner(Protocol):
    """A loaded engine. Any thread may call `run`; one thread at a time calls the rest."""

    input_names: Sequence[str]
    output_names: Sequence[str]

    def run(
        self, inputs: Sequence[torch.Tensor], shapes: Shapes | None = None, then: Then | None = None
    ) -> Any:
        """The outputs, which belong to the caller. `shapes`, if given, are those of `inputs`.

        With `then`, what that makes of the outputs. On a GPU it is called while the engine runs,
        before the checks: it may queue work on the outputs, but must neither read nor keep them.

        Raises Declined if an input is outside its limits or an output is not finite. A runner
        opened with no limits checks neither. Both checks take in the padding, on every device.
        """

    def maintain(self) -> bool:
        """Do a piece of the slow work that earlier calls have asked for; True if there was any."""
        return False

    def memory_for(self, shapes: Shapes) -> int:
        """The bytes that are held just for calls of these shapes."""
        return 0

    def save_cache(self, folder: Path) -> None:
        """Leave in the engine's folder whatever makes the next load faster. Run a call first.

        On a GPU that includes whether the engine can be captured, which this finds out.
        """
        return None

    def close(self) -> None:
        """Free the engine, once the calls under way have ended. Later calls are declined."""


CLOSED = "engine was being replaced"
OTHER_RESULT = "a result of another form than was proved"

IN_REQUEST = threading.RLock()
"""Held while a request is handled, and while a CUDA graph is captured.

During a capture, another thread's `torch.cuda.synchronize()` or random numbers raise. So the few
milliseconds of a capture are put between two requests.
"""
_BREATH, _PATIENCE = 0.01, 0.5  # seconds


def between_requests(steps: Iterator[None]) -> None:
    """Take steps that hold the interpreter, so that a short request waits for one at the most.

    The waits for their turns add up to `_PATIENCE` at the most: a ban is stored only afterwards.
    """
    patience = _PATIENCE
    while True:
        asked = time.monotonic()
        is_mine = IN_REQUEST.acquire(timeout=max(0.0, patience))
        patience -= time.monotonic() - asked
        try:
            next(steps)
        except StopIteration:
            return
        finally:
            if is_mine:
                IN_REQUEST.release()
        time.sleep(_BREATH)
