"""What a host supplies: the modules, the bounds of a request, and a way to load a copy of them.

A host makes a `Tuner` of a `Host`, starts it, and puts `tuner.board.request()` around each request.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from servetune.data import Data
from servetune.settings import Settings


class Loader(Data):
    """How a builder gets a copy of the modules. It is another process, perhaps on another node."""

    function: str
    """As `module:name`. It is called with the `Job` and a private copy of the host's folder, which
    is also the working folder and on `sys.path`. It returns what stands for the host's `roots`."""
    data: dict[str, Any] = {}
    """The host's own, as JSON."""
    patience: float = 120
    """The seconds for which the function may sleep before it counts as stuck."""


class Read(NamedTuple):
    """Something outside the modules that their code reads, such as a global."""

    space: Mapping[str, Any]
    name: str
    value: object


class Host(NamedTuple):
    """One model, as its server runs it."""

    name: str
    version: str
    folder: Path | None
    """The model's own code and files, if they lie apart."""
    roots: Sequence[object]
    """The objects that hold the modules."""
    settings: Callable[[], Settings]
    """If this raises, the model is served untuned and the status says why."""
    loader: Loader
    serial: bool = False
    """Whether it handles one request at a time, to which the calls of every thread then belong."""
    has_requests: bool = True
    """Whether it marks their bounds. If not, each call is one."""
    code: str = ""
    """A digest of the modules' code that neither the folder nor their classes' files hold."""
    reads: Sequence[Read] = ()
    """While one of these has another value, no engine answers."""
    modeless: bool = False
    """Whether `eval()` is known to make no difference to the modules."""
    handover: Callable[[IO[bytes]], None] | None = None
    """Writes what the loader is to read from standard input, and what no store may hold."""

    @property
    def sends_copies(self) -> bool:
        """Whether the builder's modules may have been pickled."""
        return self.folder is None or self.handover is not None
