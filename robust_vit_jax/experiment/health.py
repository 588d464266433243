"""Detects a failing run: one that diverges, stays at chance, or loses its robust accuracy."""

import math

import numpy as np
from ml_collections import ConfigDict

from robust_vit_jax.errors import UserError
from robust_vit_jax.experiment.build_data import RunData
from robust_vit_jax.runs.metrics import HOLDOUT_ROBUST, Curves
from robust_vit_jax.runtime.console import log, warn
from robust_vit_jax.training.state import TrainState

_MAX_SKIPS_IN_A_ROW = 10
_ENOUGH_IMAGES = 256


def check_finite(state: TrainState, final: bool, known_skips: int) -> int:
    """Raises if training has diverged. Returns the number of skipped steps, and warns of new ones.

    One skipped step at the very end of a run is tolerated.
    """
    step, skips, in_a_row = int(state.step), int(state.skipped), int(state.skips_in_a_row)
    if in_a_row >= (2 if final else _MAX_SKIPS_IN_A_ROW):
        raise UserError(
            f"Training diverged: the loss or the gradient was not finite in the {in_a_row} steps "
            f"up to step {step}. Lower optimizer.lr or set optimizer.clip_norm, in a new "
            "--workdir. Earlier checkpoints are intact."
        )
    if skips > known_skips:
        message = "By step %d, %d were skipped for a loss or gradient that was not finite."
        log.warning(message, step, skips)
    return skips


def warn_of_failure(curves: Curves, config: ConfigDict, data: RunData, known: set[str]) -> set[str]:
    """Returns the kinds of failure that the metrics show, and warns of those not yet `known`."""
    found = failures(curves, config, data.steps_per_epoch, data.chance)
    warn(warning for kind, warning in found.items() if kind not in known)
    return set(found)


def failures(
    curves: Curves, config: ConfigDict, steps_per_epoch: int, chance: float
) -> dict[str, str]:
    """Describes each kind of failure. `chance` is the best constant prediction's accuracy.

    The warm-up is left out, since accuracy is meant to fall as its attack grows stronger.
    """
    attacks, warmup = config.method != "natural", config.warmup
    ard_and_prm = warmup.epochs if attacks and (warmup.ard or warmup.prm) else 0
    first = round(max(ard_and_prm, warmup.eps_delay + warmup.eps_epochs) * steps_per_epoch)
    logged, held_out = (
        [value for step, value in curves.get(field, {}).items() if step >= first]
        for field in ("accuracy", HOLDOUT_ROBUST)
    )
    # Single batches are noisy, so they are averaged over an epoch or more.
    window = max(math.ceil(_ENOUGH_IMAGES / config.batch_size), steps_per_epoch // config.log_every)
    if len(logged) < window:
        return {}
    training, found = np.convolve(logged, np.ones(window) / window, "valid").tolist(), {}
    standard_error = math.sqrt(chance * (100 - chance) / (window * config.batch_size))
    if training[-1] <= chance + 3 * standard_error:
        found["chance"] = (
            f"Training accuracy is {training[-1]:.1f}%, no better than the {chance:.1f}% of always "
            "giving one answer."
        )
    robust = held_out or training
    if attacks and robust[-1] < max(robust) / 2 and max(robust) > chance + 10:
        found["collapse"] = (
            f"Robust accuracy on the {'held-out' if held_out else 'training'} images has collapsed "
            f"from {max(robust):.1f}% to {robust[-1]:.1f}%."
        )
    return found
