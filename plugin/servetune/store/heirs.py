"""Which target inherits one that is stored under the id that release 0.1.0 gave it.

That id holds a backend's release, and leaves out sub-packages and zipped files. Nothing says
which of those its engines were built from, so the first to come is taken to be the one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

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


def has_decided(target: TargetStore) -> bool:
    """Whether it is known to have an engine, a pin or a ban."""
    with contextlib.suppress(StoreError, OSError):
        current = target.current()
        return current is not None and not current.is_blank()
    return False


def target_id(model: ModelStore, baked: Callable[[str], TargetStore], old: str, own: str) -> str:
    """The target that `own` has claimed, whichever release was installed then.

    Failing that, `old` if only that has anything in the store or the archive, and no other heir.
    """
    with contextlib.suppress(StoreError, OSError):
        for name in model.targets():
            if heir_of(model.target(name)) == own:
                return name
    decided = {n for n in (old, own) if has_decided(model.target(n)) or has_decided(baked(n))}
    if decided != {old}:
        return own
    try:
        heir = _register(model.target(old)).update(lambda first: first or Heir(target=own))
    except (Damaged, Unfamiliar):
        return own
    except (StoreError, OSError):  # a store that cannot be written to refuses nobody
        return old
    return old if heir.target == own else own
