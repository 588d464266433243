"""Logs the metrics in another thread, so that the loop never waits for the step it has launched."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from robust_vit_jax.errors import UserError
from robust_vit_jax.runs.metrics import HOLDOUT_NATURAL, HOLDOUT_ROBUST, MetricsWriter
from robust_vit_jax.runtime.console import Progress, log
from robust_vit_jax.training.step import Metrics

# This many queued steps keep the device busy, yet let a run stop soon after a signal.
STEPS_AHEAD = 2
_MAX_SKIPS_IN_A_ROW = 10
OnMetrics = Callable[[dict[str, Any]], object]


class Monitor:
    """Logs the steps' metrics, shows progress, and raises if training diverges.

    Only the leader has a writer. `healthy` is false if the last step that was examined was skipped,
    since its loss or gradient was not finite. One skip at the very end of a run is tolerated.
    """

    def __init__(
        self,
        writer: MetricsWriter | None,
        steps: range,
        batch_size: int,
        log_every: int,
        steps_per_epoch: int,
        on_metrics: OnMetrics | None = None,
    ) -> None:
        self._writer, self._last_step = writer, steps.stop
        self._batch_size, self._log_every = batch_size, log_every
        self._progress = Progress("Training", steps.stop, "steps", done=steps.start)
        self._thread = ThreadPoolExecutor(1)
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._logged_step, self._logged_at, self._note = steps.start, time.perf_counter(), ""
        self._skipped, self._steps_per_epoch = 0, steps_per_epoch
        self._on_metrics, self._passed_on = on_metrics, len(writer.lines) if writer else 0
        self.healthy = True
        self._held_out = ""
        for line in writer.lines if writer else ():
            self._note_held_out(line)

    def follow(self, step: int, metrics: Metrics, *, checkpoint: bool) -> None:
        """Queues the metrics of a step that may still be running. `step` counts from 1.

        With `checkpoint`, it waits for the step and updates `healthy`.
        """
        self._pending.append(self._thread.submit(self._record, step, metrics, checkpoint))
        self.wait(0 if checkpoint else STEPS_AHEAD)

    def wait(self, ahead: int = 0) -> None:
        """Waits until at most `ahead` steps are pending, and raises any error of the others."""
        while len(self._pending) > ahead:
            self._pending.popleft().result()
        self.pass_on()

    def pass_on(self) -> None:
        """Gives the new lines of metrics to the user's function, and notes any held-out score.

        The caller's thread does this, since MLflow ties its active run to a thread.
        """
        for line in self._writer.lines[self._passed_on :] if self._writer else ():
            self._passed_on += 1
            self._note_held_out(line)
            try:
                if self._on_metrics:
                    self._on_metrics({k: math.nan if v is None else v for k, v in line.items()})
            except Exception as error:  # A tracking service that is down must not end the run.
                log.warning("on_metrics failed at step %d (%r).", line["step"], error)

    def _note_held_out(self, line: dict[str, Any]) -> None:
        if line.get(HOLDOUT_ROBUST) is not None:
            natural, robust = line[HOLDOUT_NATURAL], line[HOLDOUT_ROBUST]
            self._held_out = f", held out {natural:.1f}% and {robust:.1f}% attacked"

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time of this block out of `images_per_second`."""
        started = time.perf_counter()
        yield
        self._logged_at += time.perf_counter() - started

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._progress.close()

    def _record(self, step: int, metrics: Metrics, checkpoint: bool) -> None:
        jax.block_until_ready(metrics)
        logged = step % self._log_every == 0 or step == self._last_step
        if logged or checkpoint:
            values = {name: value.item() for name, value in jax.device_get(metrics).items()}
            self._check_skips(step, values, values.pop("skips_in_a_row"))
            self._note = f", loss {values['loss']:.3f}, p {values['warmup_p']:.2f}"
        if logged and self._writer:
            now, images = time.perf_counter(), (step - self._logged_step) * self._batch_size
            values["images_per_second"] = images / (now - self._logged_at)
            self._writer.write(step, values)
            self._logged_step, self._logged_at = step, now
        epoch, epochs = (-(-n // self._steps_per_epoch) for n in (step, self._last_step))
        note = f"epoch {epoch}/{epochs}{self._note}{self._held_out}"
        self._progress.advance(1, self._batch_size, note)

    def _check_skips(self, step: int, values: dict[str, float], in_a_row: int) -> None:
        ending = step == self._last_step
        if in_a_row >= (2 if ending else _MAX_SKIPS_IN_A_ROW):
            raise UserError(
                f"Training diverged: the loss or the gradient was not finite in the {in_a_row} "
                f"steps up to step {step}. Lower optimizer.lr or set optimizer.clip_norm, in a new "
                "--workdir. Earlier checkpoints are intact."
            )
        self.healthy = ending or not in_a_row
        if values["skipped_steps"] > self._skipped:
            self._skipped = int(values["skipped_steps"])
            message = "By step %d, %d were skipped for a loss or gradient that was not finite."
            log.warning(message, step, self._skipped)
