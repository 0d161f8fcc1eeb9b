"""Which code inherits a target whose id does not cover all of an archive's code.

Release 0.1.0 left sub-packages and zipped files out of the fingerprint. Nothing says which of
them its engines were built from, so the first to come is taken to be the one.
"""

from __future__ import annotations

import contextlib

from servetune.data import Data
from servetune.errors import Damaged, StoreError
from servetune.store.documents import Register
from servetune.store.target import TargetStore

FILE = "heir.json"


class Heir(Data):
    fingerprint: str


def _register(target: TargetStore) -> Register[Heir]:
    return Register(target.documents, f"{target.prefix}/{FILE}", Heir)


def heir_of(target: TargetStore) -> Heir | None:
    """None if there is none, or if the store cannot be reached."""
    try:
        return _register(target).read()
    except Damaged:
        return Heir(fingerprint="")
    except (StoreError, OSError):
        return None


def has_decided(target: TargetStore) -> bool:
    """Whether it is known to have an engine, a pin or a ban."""
    with contextlib.suppress(StoreError, OSError):
        current = target.current()
        return current is not None and not current.is_blank()
    return False


def claim(target: TargetStore, heir: Heir) -> bool:
    """False if another has come first. A store that cannot be written to refuses nobody."""
    try:
        return _register(target).update(lambda first: first or heir) == heir
    except Damaged:
        return False
    except (StoreError, OSError):
        return True
