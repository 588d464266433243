"""Prints results to standard output, and messages and progress to standard error."""

import contextlib
import functools
import io
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

from tqdm import tqdm

from robust_vit_jax.runtime.compile_clock import CompileClock
from robust_vit_jax.runtime.time_left import TimeLeft

_SECONDS_BETWEEN_LINES = 10.0
_LONG_COMPILATION = 5.0  # In seconds, as are the next.
_SILENCE_OF_A_BAR, _SILENCE_OF_A_LOG, _LONGEST_SILENCE = 5.0, 30.0, 600.0
_COMPILING = CompileClock()
_STATUS = "{n_fmt}/{total_fmt} {unit}{postfix}"


def show(text: str, stream: TextIO | None) -> None:
    """Prints text above any progress bar. A pipe that is closed, as by `head`, is not an error."""
    if stream is None:
        return
    try:
        tqdm.write(text, file=stream)
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        show(prefix + record.getMessage(), sys.stderr)


@functools.cache
def _attach_handler(logger: logging.Logger) -> None:
    logger.addHandler(_AboveTheBar())
    logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


class _Log(logging.LoggerAdapter[logging.Logger]):
    """The package's logger. It is set up at its first message, so an import changes nothing."""

    def isEnabledFor(self, level: int) -> bool:
        _attach_handler(self.logger)
        return super().isEnabledFor(level)


log = _Log(logging.getLogger("robust_vit_jax"))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


@contextlib.contextmanager
def _every_second(function: Callable[[], None]) -> Iterator[None]:
    """Calls the function from another thread, since this one may be inside XLA for minutes."""
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(1):
            function()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _next_silence(waited: float) -> float:
    """Returns the time until the next line about a wait, which grows so that a log stays short."""
    return min(max(waited, _SILENCE_OF_A_LOG), _LONGEST_SILENCE)


@contextlib.contextmanager
def announcing_compilations() -> Iterator[None]:
    """Logs a line during each long compilation, and keeps compiling out of every `Progress`."""
    if _COMPILING.is_listening:  # A callback of a run may evaluate a model.
        yield
        return
    idle_at, quiet_until = time.monotonic(), 0.0

    def look() -> None:
        nonlocal idle_at, quiet_until
        now = time.monotonic()
        if not _COMPILING.running:
            idle_at = now
        elif now - idle_at >= _LONG_COMPILATION and now >= quiet_until:
            log.info("Compiling, for %s so far.", tqdm.format_interval(now - idle_at))
            quiet_until = now + _next_silence(now - idle_at)

    with _COMPILING.listening(), _every_second(look):
        yield


def _working_time() -> float:
    """Returns the reading of a clock that stands still while JAX compiles."""
    return time.monotonic() - _COMPILING.seconds()


class _LogLines(io.TextIOBase):
    """Logs each state that tqdm draws as a line, since a file cannot be drawn over."""

    _last = ""

    def write(self, text: str) -> int:
        # tqdm draws its last state again when it closes.
        if (line := text.strip()) and line != self._last:
            log.info("%s", line)
            self._last = line
        return len(text)


class Progress:
    """Shows throughput and time left, as a bar on a terminal or in a notebook, or else as lines.

    While nothing finishes, it shows that the work goes on, in place of figures that are stale.
    `slots` units are worked on side by side, and one costs at most `most`; see `TimeLeft`.
    """

    def __init__(
        self,
        title: str,
        total: int,
        unit: str,
        done: int = 0,
        shown: bool = True,
        slots: int = 1,
        most: int = 0,
    ) -> None:
        live = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._live, self._images, self._units, self._note = live, 0, 0, ""
        self._started = time.monotonic()
        self._restart_silence()
        self._time_left = TimeLeft(total - done, slots, most)
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=unit,
            disable=not (shown and log.isEnabledFor(logging.INFO)),
            miniters=1,
            file=sys.stderr if live else _LogLines(),
            position=None if live else 0,
            mininterval=0.1 if live else _SECONDS_BETWEEN_LINES,
            dynamic_ncols=live,
            bar_format=("{l_bar}{bar}| " if live else "{desc}: ") + _STATUS,
        )
        self._stack = contextlib.ExitStack()
        self._stack.callback(self._bar.close)
        if not self._bar.disable:
            self._stack.enter_context(_every_second(self._break_silence))

    def advance(self, count: int, images: int, note: str = "") -> None:
        """Records that `count` more units are done, which took `images` images."""
        self._images, self._units, self._note = self._images + images, self._units + count, note
        self._restart_silence()
        self._time_left.record(count, self._advanced_at)
        seconds, pace = self._time_left.seconds(), self._time_left.pace()
        left = "" if seconds is None else f"{tqdm.format_interval(seconds)} left"
        rate = "" if pace is None else _per_second(pace * self._images / self._units)
        self._bar.set_postfix_str(", ".join(filter(None, (left, rate, note))), refresh=False)
        self._bar.update(count)

    def finish_images(self, costs: Sequence[int], turns: Iterable[int] = ()) -> None:
        """Records that some more images are done, with their work and their turns in the queue."""
        self._time_left.record_costs(costs, turns)
        self.advance(len(costs), len(costs))

    def close(self) -> None:
        self._stack.close()

    def _restart_silence(self) -> None:
        self._advanced_at = _working_time()
        silence = _SILENCE_OF_A_BAR if self._live else _SILENCE_OF_A_LOG
        self._quiet_until = self._advanced_at + silence

    def _break_silence(self) -> None:
        if (now := _working_time()) >= self._quiet_until:
            # A bar is drawn over, so it can count each second.
            self._quiet_until = now + (0 if self._live else _next_silence(now - self._advanced_at))
            going = f"still working after {tqdm.format_interval(time.monotonic() - self._started)}"
            self._bar.set_postfix_str(", ".join(filter(None, (going, self._note))))


def _per_second(images: float) -> str:
    return f"{images:,.1f} images/s" if images >= 1 else f"{images:.2g} images/s"
