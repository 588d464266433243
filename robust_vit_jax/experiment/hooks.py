"""What the training loop does between steps: it saves, scores the held-out images and warns."""

import dataclasses
import math
import time
from collections.abc import Callable

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.experiment.build_data import RunData
from robust_vit_jax.experiment.build_evaluator import measure_holdout
from robust_vit_jax.experiment.health import health_warnings
from robust_vit_jax.experiment.monitor import STEPS_AHEAD, Monitor
from robust_vit_jax.experiment.out_of_memory import explain_evaluation_oom
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.runs.checkpoints import CheckpointWriter
from robust_vit_jax.runs.metrics import HOLDOUT_ATTACK, MetricsWriter
from robust_vit_jax.runtime import signals
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.devices import make_mesh, on_this_host
from robust_vit_jax.runtime.hosts import ClusterMax, is_leader, on_leader
from robust_vit_jax.training.state import TrainState
from robust_vit_jax.training.step import StepSettings


class SaveTimer:
    """Decides when a signal or `checkpoint_minutes` calls for a checkpoint. All processes agree."""

    def __init__(self, minutes: float, mesh: Mesh) -> None:
        self._seconds = 60 * minutes if minutes and is_leader() else math.inf
        self._agreed = ClusterMax(mesh, STEPS_AHEAD)
        self.restart()

    def restart(self) -> None:
        self._due = time.monotonic() + self._seconds

    def poll(self) -> list[int]:
        """Returns the signal that any process has received, or 0, and whether a save is due."""
        if due := time.monotonic() >= self._due:
            self._due = math.inf  # Telling the other processes once is enough.
        return self._agreed(signals.received(), due)


@dataclasses.dataclass
class Saver:
    """Saves a step's metrics and then its checkpoint. Only the leader has a `MetricsWriter`."""

    checkpoints: CheckpointWriter
    metrics: MetricsWriter | None
    monitor: Monitor
    steps_per_epoch: int
    saved_step: int

    def save(self, step: int, state: TrainState) -> None:
        """Starts to save the step, unless it is saved already or its update was skipped."""
        # Weights that give NaN must not cause the last good checkpoints to be pruned.
        if self.monitor.healthy and step > self.saved_step:
            self._store_metrics()
            self.checkpoints.save(step, step // self.steps_per_epoch, state)
            self.saved_step = step

    def save_before_error(self, step: int, state: TrainState) -> None:
        """Saves before this process raises an error, unless it is one of several.

        In a cluster, the other processes would not join in the save.
        """
        if jax.process_count() == 1 and step > self.saved_step:
            self.monitor.wait()
            self.monitor.healthy = not int(state.skips_in_a_row)
            self.save(step, state)

    def save_scores(self, step: int, accuracy: dict[str, float]) -> None:
        """Records the held-out accuracies. The accuracy under PGD decides the best checkpoint."""
        if self.metrics:
            self.metrics.write_holdout(step, accuracy)
            self.monitor.pass_on()
        if step == self.saved_step:
            self._store_metrics()
            self.checkpoints.add_score(step, float(accuracy[HOLDOUT_ATTACK]))

    def _store_metrics(self) -> None:
        on_leader(lambda: self.metrics.store() if self.metrics else None)


def score_holdout(
    config: ConfigDict, data: RunData, step: int, model: Classifier, saver: Saver
) -> None:
    """Evaluates the model of that step on the held-out images, if any, and saves the scores."""
    if not len(data.holdout):
        return
    saver.checkpoints.wait()  # The epoch is then saved even if the evaluation fails.
    with explain_evaluation_oom(config):
        report = measure_holdout(config, data, on_this_host(model, make_mesh()))
    for warning in report["warnings"]:
        log.warning("On the held-out images at step %d, %s", step, warning)
    saver.save_scores(step, report["accuracy"])


def health_check(
    config: ConfigDict, data: RunData, settings: StepSettings, metrics: MetricsWriter | None
) -> Callable[[], None]:
    """Returns a function that warns of each sign of a failing run when it first appears."""
    warmup_steps, warned = max(settings.warmup.steps, settings.eps_steps), set[str]()

    def check() -> None:
        nonlocal warned
        lines = metrics.lines if metrics else []
        warnings = health_warnings(lines, config, data.steps_per_epoch, warmup_steps, data.chance)
        for kind in sorted(warnings.keys() - warned):
            log.warning("%s", warnings[kind])
        warned = set(warnings)

    return check
