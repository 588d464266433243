"""What happens between steps: metrics, held-out accuracy, checkpoints and signals."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

import jax

from robust_vit_jax import interruption
from robust_vit_jax.checkpoints import Checkpoint
from robust_vit_jax.classifier import Classifier
from robust_vit_jax.console import log
from robust_vit_jax.devices import on_this_host
from robust_vit_jax.hosts import Ballot, gather, is_leader, on_leader
from robust_vit_jax.storage import Workdir
from robust_vit_jax.training.experiment import HOLDOUT_ATTACK, Experiment
from robust_vit_jax.training.health import health_warnings
from robust_vit_jax.training.metrics import MetricsWriter
from robust_vit_jax.training.monitor import STEPS_AHEAD, Monitor
from robust_vit_jax.training.recipe import Recipe
from robust_vit_jax.training.saving import CheckpointWriter
from robust_vit_jax.training.shortage import evaluation_shortage
from robust_vit_jax.training.state import TrainState


class Keeper:
    """Every process has one, and they all decide alike. `stack` closes what it opens.

    `facts` go into the metadata of each checkpoint.
    """

    def __init__(
        self,
        experiment: Experiment,
        workdir: Workdir,
        recipe: Recipe,
        facts: dict[str, Any],
        steps: range,
        earlier: Sequence[Checkpoint],
        unscored: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        config = experiment.config
        self._experiment = experiment
        self._warmup_steps = max(recipe.warmup.steps, recipe.eps_steps)
        self._checkpoints = CheckpointWriter(workdir, facts, earlier)
        stack.callback(self._checkpoints.close)
        self._metrics = MetricsWriter(workdir, steps.start, unscored) if is_leader() else None
        if self._metrics:
            stack.callback(self._metrics.close)
        self._monitor = Monitor(self._metrics, steps, config.batch_size, config.log_every)
        stack.callback(self._monitor.close)
        self._ballot = Ballot(experiment.mesh, STEPS_AHEAD)
        self._interval = 60 * config.checkpoint_minutes if is_leader() else 0
        self._due = time.monotonic() + (self._interval or math.inf)
        self._saved_step, self._warned = steps.start, set[str]()

    def after_step(self, step: int, state: TrainState, metrics: dict[str, jax.Array]) -> None:
        self._checkpoints.check()
        if due := time.monotonic() >= self._due:
            self._due = math.inf  # One vote is enough.
        signal, timed = self._ballot(interruption.received(), due)
        saving = bool(signal or timed or step % self._experiment.steps_per_epoch == 0)
        self._monitor.follow(step, metrics, checkpoint=saving)
        if saving:
            self.save(step, state, signal)

    def save(self, step: int, state: TrainState, signal: int = 0) -> None:
        """After an epoch it then scores the checkpoint, unless a signal comes. Raises for that."""
        started = time.perf_counter()
        if not signal:  # A preemption leaves no time for it.
            self._checkpoints.read_back()
        self._write(step, state)
        try:
            if signal:
                interruption.stop(signal)
            if step % self._experiment.steps_per_epoch == 0:
                self._score(step, state.result)
                self._warn_of_ill_health()
        except (KeyboardInterrupt, interruption.Terminated):
            self._checkpoints.wait()
            log.info("Stopping. The last checkpoint is of step %d.", self._saved_step)
            raise
        self._due = time.monotonic() + (self._interval or math.inf)
        self._monitor.discount(time.perf_counter() - started)

    def save_what_there_is(self, step: int, state: TrainState) -> None:
        """Before an error of this process alone. In a cluster, the others would not join in."""
        if jax.process_count() == 1 and step > self._saved_step:
            self._monitor.wait()
            self._monitor.healthy = not int(state.skips_in_a_row)
            self._write(step, state)
        if signal := interruption.received():  # It may have ended a worker that was starting.
            interruption.stop(signal)

    def finish(self) -> None:
        self._checkpoints.read_back()
        if signal := max(gather(interruption.received())):
            interruption.stop(signal)

    def _write(self, step: int, state: TrainState) -> None:
        # Weights that give NaN must not push out the last good ones.
        if self._monitor.healthy and step > self._saved_step:
            self._store_metrics()
            self._checkpoints.save(step, step // self._experiment.steps_per_epoch, state)
            self._saved_step = step

    def _store_metrics(self) -> None:
        on_leader(lambda: self._metrics.store() if self._metrics else None)

    def _score(self, step: int, model: Classifier) -> None:
        """PGD accuracy on the held-out training images, which decides the best checkpoint."""
        experiment = self._experiment
        if not len(experiment.holdout):
            return
        self._checkpoints.wait()  # However scoring ends, the epoch is then safe.
        with evaluation_shortage(experiment.config):
            report = experiment.measure_holdout(on_this_host(model, experiment.mesh))
        accuracy = report["accuracy"]
        if self._metrics:
            self._metrics.write(step, {f"holdout_{name}": accuracy[name] for name in accuracy})
        for warning in report["warnings"]:
            log.warning("On the held-out images at step %d, %s", step, warning)
        if step == self._saved_step:
            self._store_metrics()
            self._checkpoints.add_score(step, float(accuracy[HOLDOUT_ATTACK]))

    def _warn_of_ill_health(self) -> None:
        experiment, lines = self._experiment, self._metrics.lines if self._metrics else []
        warnings = health_warnings(
            lines,
            experiment.config,
            experiment.steps_per_epoch,
            self._warmup_steps,
            experiment.chance,
        )
        for kind in sorted(warnings.keys() - self._warned):
            log.warning("%s", warnings[kind])
        self._warned = set(warnings)
