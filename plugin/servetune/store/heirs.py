"""Which target inherits one that is stored under the id that release 0.1.0 gave it.

That id holds a backend's release, and leaves out sub-packages and zipped files. Nothing says
which of those its engines were built from, so the first to come is taken to be the one.
"""

from __future__ import annotations

import contextlib

from servetune.data import Data
from servetune.errors import Damaged, StoreError, Unfamiliar
from servetune.store.documents import Register
from servetune.store.store import ModelStore
from servetune.store.target import TargetStore


class Heir(Data):
    target: str
    """The id that it would have by itself."""


def _register(target: TargetStore) -> Register[Heir]:
    return Register(target.documents, f"{target.prefix}/heir.json", Heir)


def heir_of(target: TargetStore) -> str | None:
    with contextlib.suppress(StoreError, OSError):
        return heir.target if (heir := _register(target).read()) else None
    return None


def inherited(model: ModelStore, heir: str) -> str | None:
    """The target that it is known to have claimed, whichever release was installed then."""
    with contextlib.suppress(StoreError, OSError):
        return next((name for name in model.targets() if heir_of(model.target(name)) == heir), None)
    return None


def has_decided(target: TargetStore) -> bool:
    """Whether it is known to have an engine, a pin or a ban."""
    with contextlib.suppress(StoreError, OSError):
        current = target.current()
        return current is not None and not current.is_blank()
    return False


def claim(target: TargetStore, heir: str) -> bool:
    """False if another has come first. A store that cannot be written to refuses nobody."""
    try:
        return _register(target).update(lambda first: first or Heir(target=heir)).target == heir
    except (Damaged, Unfamiliar):
        return False
    except (StoreError, OSError):
        return True
