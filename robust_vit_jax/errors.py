"""Defines the error that a user can fix, and helpers for writing its messages."""

import difflib
import errno
import re
from collections.abc import Iterable

# TensorStore and XLA put a status in the text of a plain exception.
_TRANSIENT_STATUS = (
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED|PERMISSION_DENIED|"
    r"UNAUTHENTICATED):"
)


class UserError(ValueError):
    """A mistake in a config, a file or an argument. The message gives the cause and the cure."""


class InUse(UserError):
    """Another run holds the work directory. Unlike other user errors, a retry may succeed."""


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


def is_transient(error: BaseException | None) -> bool:
    """Returns whether an error is due to the network, the machine or access, not a file's content.

    The errors that led to it count too.
    """
    while error is not None:
        code = getattr(error, "code", None) or getattr(error, "status", None)
        if (
            isinstance(error, ConnectionError | TimeoutError | PermissionError | MemoryError)
            or getattr(error, "errno", None) in (errno.ESTALE, errno.EMFILE, errno.ENOMEM)
            or (isinstance(code, int) and (code >= 500 or code in (408, 429)))
            or re.search("Connect|Timeout|Transport|Retry", type(error).__name__)
            or re.search(_TRANSIENT_STATUS, str(error))
        ):
            return True
        error = error.__cause__ or error.__context__
    return False


def first_line(error: BaseException) -> str:
    """Returns the first line of an exception's text, or else its type, to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
