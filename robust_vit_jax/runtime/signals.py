"""Ctrl-C and SIGTERM, put off until there is a good place to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

_received: list[int] = []
_depth = 0


class Terminated(SystemExit):
    """SIGTERM. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


def stop(number: int, frame: Any = None) -> NoReturn:
    """Raises what that signal stands for. It serves as a handler too."""
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated()


def stop_if(number: int) -> None:
    if number:
        stop(number)


def received() -> int:
    """The first signal that was put off, or 0."""
    return _received[0] if _received else 0


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Notes a signal for `received`, and stops at the end. A second Ctrl-C stops at once."""
    global _depth
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread gets signals.
        return
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, _note) for number in numbers}
    _depth += 1
    try:
        yield
        if _depth == 1:
            stop_if(received())
    finally:
        _depth -= 1
        if not _depth:
            _received.clear()
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _note(number: int, frame: Any) -> None:
    # Schedulers repeat SIGTERM without meaning any more by it.
    if number == signal.SIGINT and number in _received:
        stop(number)
    _received.append(number)
