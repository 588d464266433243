"""The training loop."""

import contextlib
import time
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.data.loader import UnreadableLog
from robust_vit_jax.errors import UserError
from robust_vit_jax.experiment.build_data import RunData, build_batches
from robust_vit_jax.experiment.build_step import (
    build_step_settings,
    for_training,
    with_verified_attention,
)
from robust_vit_jax.experiment.hooks import Saver, SaveTimer, health_check, score_holdout
from robust_vit_jax.experiment.monitor import Monitor, OnMetrics
from robust_vit_jax.experiment.resume import checkpoint_metadata, resumed_state
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.runs.checkpoints import CheckpointWriter, Restored
from robust_vit_jax.runs.metrics import MetricsWriter
from robust_vit_jax.runs.workdir import Workdir
from robust_vit_jax.runtime import signals
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.devices import make_mesh, place, replicate
from robust_vit_jax.runtime.hosts import gather, is_leader
from robust_vit_jax.training.objectives import UserLoss
from robust_vit_jax.training.sharding import compile_steps, state_shardings
from robust_vit_jax.training.step import initial_state


def fit(
    config: ConfigDict,
    data: RunData,
    workdir: Workdir,
    model: Classifier,
    resumed: Restored | None,
    loss: UserLoss | None = None,
    on_metrics: OnMetrics | None = None,
) -> None:
    """Trains to the last epoch. On a signal, it saves a checkpoint and raises.

    The model's arrays are donated to the training step, so the caller must not use them again.
    """
    mesh, steps_per_epoch = make_mesh(), data.steps_per_epoch
    steps = range(resumed.checkpoint.step if resumed else 0, config.epochs * steps_per_epoch)
    metadata = checkpoint_metadata(config, data, model, resumed)
    settings = build_step_settings(config, steps_per_epoch, mesh, loss, model.network)
    model = model.replace(provenance=Provenance())  # Its warnings would repeat every epoch.
    model = with_verified_attention(for_training(model, config, mesh), config, mesh)
    state = resumed_state(model, settings, resumed) if resumed else initial_state(model, settings)
    state = place(state, state_shardings(state, mesh, config.shard_parameters))

    started = time.perf_counter()
    train_step = compile_steps(mesh, state, replicate(settings, mesh), steps)
    log.info("Compiled the training step in %.1f s.", time.perf_counter() - started)

    unscored = lacks_score(data, resumed)
    unreadable = UnreadableLog(len(data.train), len(data.extra.split) if data.extra else 0)
    with signals.deferred_signals(), contextlib.ExitStack() as stack:

        def opened(resource: Any) -> Any:
            return stack.enter_context(contextlib.closing(resource))

        checkpoints = opened(CheckpointWriter(workdir, metadata, resumed.found if resumed else []))
        writer = opened(MetricsWriter(workdir, steps.start, unscored)) if is_leader() else None
        pace = config.batch_size, config.log_every, steps_per_epoch
        monitor = opened(Monitor(writer, steps, *pace, on_metrics))
        batches = opened(build_batches(config, data, model, steps, unreadable))
        saver = Saver(checkpoints, writer, monitor, steps_per_epoch, steps.start)
        timer = SaveTimer(config.checkpoint_minutes, mesh)
        check_health = health_check(config, data, settings, writer)
        try:
            if unscored:
                with monitor.paused():
                    score_holdout(config, data, steps.start, state.result, saver)
                    check_health()
                timer.restart()
            for step in range(steps.start + 1, steps.stop + 1):
                try:
                    batch = next(batches)
                except (UserError, OSError, RuntimeError):  # A read failed, or a worker has died.
                    saver.save_before_error(step - 1, state)
                    signals.stop_if(signals.received())  # A signal may have killed a new worker.
                    raise
                state, metrics = train_step(step - 1, state, *batch)
                if unreadable.reasons:
                    metrics["unreadable_images"] = np.int32(len(unreadable.reasons))

                checkpoints.check()
                (signal, due), ends_epoch = timer.poll(), step % steps_per_epoch == 0
                monitor.follow(step, metrics, checkpoint=bool(signal or due or ends_epoch))
                if signal:  # A preemption leaves no time to read the last checkpoint back.
                    saver.save(step, state)
                    signals.stop(signal)
                if due or ends_epoch:
                    with monitor.paused():
                        checkpoints.read_back()
                        saver.save(step, state)
                        if ends_epoch:
                            score_holdout(config, data, step, state.result, saver)
                            check_health()
                    timer.restart()
            checkpoints.read_back()
            signals.stop_if(max(gather(signals.received())))
        except (KeyboardInterrupt, signals.Terminated):
            checkpoints.wait()
            log.info("Stopping. The last checkpoint is of step %d.", saver.saved_step)
            raise


def lacks_score(data: RunData, resumed: Restored | None) -> bool:
    """Returns whether the run stopped between saving an epoch and scoring it on held-out images."""
    if not (resumed and len(data.holdout)):
        return False
    return resumed.checkpoint.step % data.steps_per_epoch == 0 and resumed.checkpoint.score is None
