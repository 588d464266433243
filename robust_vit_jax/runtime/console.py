"""Prints results to standard output, and messages and progress to standard error."""

import functools
import logging
import os
import sys
import time
from collections.abc import Iterable
from typing import TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10.0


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


class Progress:
    """Shows throughput and time left, as a bar on a terminal or in a notebook, or else as lines."""

    def __init__(
        self, title: str, total: int, unit: str, done: int = 0, shown: bool = True
    ) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done = self._done_before = done
        self._images = 0
        self._started = self._printed = time.monotonic()
        interactive = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=unit,
            disable=not (shown and interactive and log.isEnabledFor(logging.INFO)),
            dynamic_ncols=True,
            smoothing=0,
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} {unit}, {remaining} left{postfix}",
        )
        self._plain = shown and not interactive

    def advance(self, count: int, images: int, note: str = "") -> None:
        """Records that `count` more units are done, which took `images` images."""
        self._done += count
        self._images += images
        now = time.monotonic()
        elapsed = max(now - self._started, 1e-9)
        status = f"{self._images / elapsed:,.1f} images/s" + (f", {note}" if note else "")
        if not self._plain:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(count)
        elif now - self._printed >= _SECONDS_BETWEEN_LINES or self._done == self._total:
            self._printed = now
            seconds = elapsed * (self._total - self._done) / (self._done - self._done_before)
            left = tqdm.format_interval(seconds)
            position = f"{self._done}/{self._total} {self._unit}"
            log.info("%s: %s, %s left, %s", self._title, position, left, status)

    def close(self) -> None:
        self._bar.close()
