"""Defers Ctrl-C and SIGTERM until the program reaches a safe point to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

_received: list[int] = []
_depth = 0


class Terminated(SystemExit):
    """The exception for SIGTERM. Like KeyboardInterrupt, `except Exception` does not catch it."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


def stop(number: int, frame: Any = None) -> NoReturn:
    """Raises the exception for a signal. It also serves as a signal handler."""
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated()


def stop_if(number: int) -> None:
    """Raises the exception for a signal, unless its number is 0."""
    if number:
        stop(number)


def received() -> int:
    """Returns the number of the first deferred signal, or 0 if there is none."""
    return _received[0] if _received else 0


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Records signals for `received`, and raises the first when the outermost block ends.

    A second Ctrl-C raises at once.
    """
    global _depth
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread gets signals.
        return
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, _record) for number in numbers}
    _depth += 1
    try:
        yield
        if _depth == 1:
            stop_if(received())
    finally:
        _depth -= 1
        if not _depth:
            _received.clear()
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _record(number: int, frame: Any) -> None:
    # Only Ctrl-C escalates, because schedulers routinely repeat SIGTERM.
    if number == signal.SIGINT and number in _received:
        stop(number)
    _received.append(number)
