"""Defines the error that a user can fix, and helpers for writing its messages."""

import contextlib
import difflib
import errno
import re
from collections.abc import Iterable, Iterator

# TensorStore and XLA put a status in the text of a plain exception.
_OUTAGE_STATUS = r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED):"
_ACCESS_STATUS = r"\b(PERMISSION_DENIED|UNAUTHENTICATED):"
# The HTTP libraries share no base class with each other or with Python's ConnectionError.
_OUTAGE_CLASS = "Connect|Timeout|Transport|Retry|Proxy|Payload|ChunkedEncoding"
# NFS and gcsfuse report a lost server with the first four.
_OUTAGE_NUMBERS = (
    errno.EIO,
    errno.ESTALE,
    errno.ENOTCONN,
    errno.EHOSTDOWN,
    errno.EMFILE,
    errno.ENOMEM,
)


class UserError(ValueError):
    """A mistake in a config, a file or an argument. The message gives the cause and the cure."""


class InUse(UserError):
    """Another run holds the work directory. Unlike other user errors, a retry may succeed."""


class Outage(UserError, OSError):
    """The network, a service or the storage has failed. The same command may succeed later."""


def exit_status(error: UserError) -> int:
    """Returns 75, which is EX_TEMPFAIL of sysexits.h, if a retry may succeed, and otherwise 2."""
    return 75 if isinstance(error, InUse | Outage) else 2


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Returns the error for an unknown name, with the nearest match and, if few, all choices."""
    names = list(known)
    message = f"Unknown {kind} {name!r}."
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    if nearest:
        message += f" Did you mean {nearest[0]!r}?"
    if len(names) <= 20:
        message += f" Choose from: {', '.join(names)}."
    return UserError(message)


def failure(cause: str, error: BaseException, cure: str) -> UserError:
    """Returns the error to raise in place of `error`: an Outage if it is one, or else the cure."""
    return outage(cause) if is_outage(error) else UserError(f"{cause}. {cure}")


@contextlib.contextmanager
def explain_read_errors(what: str, cure: str) -> Iterator[None]:
    """Raises an OSError from reading `what` as an Outage if it is one, or else with the cure."""
    try:
        yield
    except Outage:
        raise
    except OSError as error:
        raise failure(f"Cannot read {what} ({error})", error, cure) from error


def outage(cause: str) -> Outage:
    """Returns the error for a failure that may pass."""
    return Outage(f"{cause}. Check the connection and the storage, then run the same command.")


def is_outage(error: BaseException) -> bool:
    """Returns whether the network, a service or the storage caused an error or its causes."""
    return any(
        isinstance(cause, Outage | ConnectionError | TimeoutError)
        or getattr(cause, "errno", None) in _OUTAGE_NUMBERS
        or is_outage_status(getattr(cause, "code", None) or getattr(cause, "status", None))
        or any(re.search(_OUTAGE_CLASS, base.__name__) for base in type(cause).__mro__)
        or re.search(_OUTAGE_STATUS, str(cause))
        for cause in _causes(error)
    )


def is_outage_status(status: object) -> bool:
    """Returns whether an HTTP status means that the same request may succeed later."""
    return isinstance(status, int) and (status >= 500 or status in (408, 429))


def is_transient(error: BaseException) -> bool:
    """Returns whether an error is due to an outage, memory or access, not a file's content."""
    return is_outage(error) or any(
        isinstance(cause, PermissionError | MemoryError) or re.search(_ACCESS_STATUS, str(cause))
        for cause in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error, and the errors that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def first_line(error: BaseException) -> str:
    """Returns the first line of an exception's text, or else its type, to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
