"""The errors that ServeTune raises on purpose."""


class ServeTuneError(Exception):
    """A fault that the user can mend. The message names the cause and the remedy."""


class Untunable(ServeTuneError):
    """The module cannot be tuned safely, and trying again would not change that."""


def one_line(error: BaseException, limit: int = 300) -> str:
    """The gist of any error, short enough for a status or a log line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, ServeTuneError | Unreachable):
        return " ".join(lines)[: 2 * limit]
    return f"{type(error).__name__}: {lines[0] if lines else ''}"[:limit]


class UnknownModel(ServeTuneError):
    """The store has never heard of this model or version."""


class Conflict(ServeTuneError):
    """An operation that cannot be done in the model's present state."""


class StoreError(ServeTuneError):
    """The store cannot be used."""


class Damaged(StoreError):
    """A stored file is missing or does not match its checksum."""


class Unreachable(OSError):
    """An object store did not answer, or refused."""

    REMEDY = "Check the bucket, the credentials and AWS_ENDPOINT_URL."


class NotFollowed(ServeTuneError):
    """An order is in the store, but the workers have not carried it out in time."""
