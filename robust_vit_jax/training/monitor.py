"""Follows the steps from another thread, so that the loop never waits for the one it launched."""

import collections
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from robust_vit_jax.console import Progress
from robust_vit_jax.errors import UserError
from robust_vit_jax.training.metrics import MetricsWriter
from robust_vit_jax.training.step import Metrics

# Enough queued steps to keep the device busy, and few enough to bound the batches that it holds.
_STEPS_AHEAD = 4


class Monitor:
    def __init__(
        self, writer: MetricsWriter, steps: range, batch_size: int, log_every: int
    ) -> None:
        self._writer, self._last_step = writer, steps.stop
        self._batch_size, self._log_every = batch_size, log_every
        self._progress = Progress("Training", steps.stop, "steps", done=steps.start)
        self._thread = ThreadPoolExecutor(1)
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._logged_step, self._logged_at, self._note = steps.start, time.perf_counter(), ""

    def follow(self, step: int, metrics: Metrics, *, checkpoint: bool) -> None:
        """Takes the metrics of a step that may still be running. `step` counts from 1.

        With `checkpoint`, waits for the step, and raises if its result is not fit to save.
        """
        self._pending.append(self._thread.submit(self._record, step, metrics, checkpoint))
        while len(self._pending) > (0 if checkpoint else _STEPS_AHEAD):
            self._pending.popleft().result()

    def discount(self, seconds: float) -> None:
        """Leaves time that was not spent on training steps out of `images_per_second`."""
        self._logged_at += seconds

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._progress.close()

    def _record(self, step: int, metrics: Metrics, checkpoint: bool) -> None:
        jax.block_until_ready(metrics)
        logged = step % self._log_every == 0 or step == self._last_step
        if logged or checkpoint:
            values = {name: float(value) for name, value in jax.device_get(metrics).items()}
            if not all(map(math.isfinite, values.values())):
                raise UserError(
                    f"Training diverged: by step {step} the loss is {values['loss']:g} and the "
                    f"gradient norm {values['grad_norm']:g}. Lower optimizer.lr or set "
                    "optimizer.clip_norm, in a new --workdir. Earlier checkpoints are intact."
                )
            self._note = f"loss {values['loss']:.3f}, p {values['warmup_p']:.2f}"
        if logged:
            now, images = time.perf_counter(), (step - self._logged_step) * self._batch_size
            self._writer.write(
                step, {**values, "images_per_second": images / (now - self._logged_at)}
            )
            self._logged_step, self._logged_at = step, now
        self._progress.advance(1, self._batch_size, self._note)
