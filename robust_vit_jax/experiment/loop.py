"""The training loop."""

import collections
import math
import time
from contextlib import closing
from typing import Any

import jax

from robust_vit_jax.config.derived import has_budget
from robust_vit_jax.data.loader import UnreadableLog
from robust_vit_jax.errors import UserError
from robust_vit_jax.experiment.budget import within_budget
from robust_vit_jax.experiment.build_data import build_batches, class_prior
from robust_vit_jax.experiment.build_evaluator import measure_holdout
from robust_vit_jax.experiment.build_step import compile_training
from robust_vit_jax.experiment.health import check_finite, warn_of_failure
from robust_vit_jax.experiment.start import Start, checkpoint_metadata
from robust_vit_jax.experiment.user_code import UserCode
from robust_vit_jax.runs.metrics import HOLDOUT_NATURAL, HOLDOUT_ROBUST, Curves, OnMetrics
from robust_vit_jax.runs.run import Run
from robust_vit_jax.runtime import signals
from robust_vit_jax.runtime.console import Progress
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.runtime.hosts import ClusterMax, gather, is_leader

# This many queued steps keep the device busy, yet let a run stop soon after a signal.
_STEPS_AHEAD = 2
_SHOWN = {
    "loss": ", loss {:.3f}",
    "warmup_p": ", p {:.2f}",
    HOLDOUT_NATURAL: ", held out {:.1f}%",
    HOLDOUT_ROBUST: " and {:.1f}% attacked",
}


def fit(run: Run, start: Start, code: UserCode, on_metrics: OnMetrics | None) -> None:
    """Trains to the last epoch. On a signal, it saves a checkpoint and raises.

    The arrays of `start` are donated to the training step, so the caller must not use them again.
    """
    config, data, mesh = run.config, start.data, make_mesh()
    steps = range(start.step, config.epochs * data.steps_per_epoch)
    metadata = checkpoint_metadata(config, start)
    prior = class_prior(config, data, start.model) if config.data.balanced else None
    state, train_step = compile_training(
        config, start.model, start.resumed, steps, mesh, code, prior
    )
    unreadable = UnreadableLog(len(data.train), len(data.extra.split) if data.extra else 0)
    seconds_between_saves = 60 * config.checkpoint_minutes or math.inf
    in_any_process = ClusterMax(mesh, _STEPS_AHEAD)
    queued: collections.deque[Any] = collections.deque(maxlen=_STEPS_AHEAD + 1)
    warned: set[str] = set()

    with (
        signals.deferred_signals(),
        run.writers(metadata, start.resumed, start.unscored, on_metrics) as (metrics, checkpoints),
        closing(Progress("Training", steps.stop, "steps", steps.start)) as progress,
        closing(build_batches(config, data, start.model, steps, unreadable)) as batches,
    ):

        def score(step: int) -> None:
            checkpoints.wait()  # The epoch is then saved even if the evaluation fails.
            scores = measure_holdout(config, data, state.result, step)
            metrics.write(step, scores)
            checkpoints.add_score(step, scores[HOLDOUT_ROBUST])

        if start.unscored:
            score(start.step)
        logged_step, logged_at, skipped = start.step, time.monotonic(), 0
        save_at = logged_at + seconds_between_saves
        for step in range(steps.start + 1, steps.stop + 1):
            try:
                batch = next(batches)
            except (UserError, OSError, RuntimeError):  # A read failed, or a worker has died.
                if jax.process_count() == 1:  # In a cluster, the others would not join in.
                    checkpoints.save(state)
                signals.stop_if(signals.received())  # A signal may have killed a new worker.
                raise
            state, results = train_step(step - 1, state, *batch)
            queued.append(results)
            jax.block_until_ready(queued[0])
            checkpoints.check()

            if overdue := is_leader() and time.monotonic() >= save_at:
                save_at = math.inf  # Telling the other processes once is enough.
            signal, due = in_any_process(signals.received(), overdue)
            ends_epoch, ends_run = step % data.steps_per_epoch == 0, step == steps.stop
            logs, saves = ends_run or step % config.log_every == 0, signal or due or ends_epoch
            saves = saves or (has_budget(config) and step == steps.stop - 1)  # Its search may stop.
            if logs or saves:
                skipped = check_finite(state, ends_run, skipped)

            if logs:
                values = {name: value.item() for name, value in jax.device_get(results).items()}
                now, images = time.monotonic(), (step - logged_step) * config.batch_size
                values["images_per_second"] = images / (now - logged_at)
                if unreadable.reasons:
                    values["unreadable_images"] = len(unreadable.reasons)
                metrics.write(step, values)
                logged_step, logged_at = step, now
            epoch = f"epoch {math.ceil(step / data.steps_per_epoch)}/{config.epochs}"
            progress.advance(1, config.batch_size, epoch + _latest(metrics.curves))

            paused_at = time.monotonic()
            budget = None
            if ends_run and has_budget(config):
                state, budget = within_budget(config, data, state)
            if saves:
                if not signal:  # A preemption leaves no time for this.
                    checkpoints.read_back()
                checkpoints.save(state, final=ends_run, budget=budget)
                signals.stop_if(signal)
            if ends_epoch and data.scores_epochs:
                score(step)
            if ends_epoch:
                warned = warn_of_failure(metrics.curves, config, data, warned)
            if saves:
                logged_at += time.monotonic() - paused_at
                save_at = time.monotonic() + seconds_between_saves
        checkpoints.read_back()
        signals.stop_if(max(gather(signals.received())))


def _latest(curves: Curves) -> str:
    """Returns the latest logged figures, for the progress bar."""
    shown = (field for field in _SHOWN if field in curves)
    return "".join(_SHOWN[field].format(next(reversed(curves[field].values()))) for field in shown)
