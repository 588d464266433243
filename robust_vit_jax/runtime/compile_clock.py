"""Measures the time that JAX spends compiling, from the events that it publishes."""

import contextlib
import threading
import time
from collections.abc import Iterator

_EVENTS = "/jax/core/compile/"  # These are tracing, lowering and XLA's own work, and they nest.


class CompileClock:
    """A clock that runs while any thread compiles, as long as it is `listening`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth, self._since, self._total = 0, 0.0, 0.0
        self.is_listening = False

    @property
    def running(self) -> bool:
        return self._depth > 0

    def seconds(self) -> float:
        with self._lock:
            return self._total + (time.monotonic() - self._since if self._depth else 0)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        from jax import monitoring  # The programs load this module even to show their help.

        monitoring.register_scalar_listener(self._begin)
        monitoring.register_event_duration_secs_listener(self._end)
        self.is_listening = True
        try:
            yield
        finally:
            monitoring.unregister_scalar_listener(self._begin)
            monitoring.unregister_event_duration_listener(self._end)
            self.is_listening, self._depth = False, 0

    def _begin(self, event: str, value: float, **_: str | int) -> None:
        if event.startswith(_EVENTS):
            with self._lock:
                self._since = self._since if self._depth else time.monotonic()
                self._depth += 1

    def _end(self, event: str, duration_secs: float, **_: str | int) -> None:
        with self._lock:
            # Another thread's compilation may have begun before the clock was listening.
            if event.startswith(_EVENTS) and self._depth:
                self._depth -= 1
                self._total += 0 if self._depth else time.monotonic() - self._since
