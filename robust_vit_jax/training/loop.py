"""The training loop."""

import contextlib
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax import interruption
from robust_vit_jax.checkpoints import Restored
from robust_vit_jax.classifier import Classifier, describe_model
from robust_vit_jax.console import log
from robust_vit_jax.devices import place, replicate
from robust_vit_jax.errors import UserError
from robust_vit_jax.provenance import Provenance
from robust_vit_jax.storage import Workdir
from robust_vit_jax.training.assembly import make_recipe
from robust_vit_jax.training.experiment import Experiment
from robust_vit_jax.training.keeper import Keeper
from robust_vit_jax.training.layout import chosen_precision, for_training, guarded
from robust_vit_jax.training.parallel import compile_steps, state_shardings
from robust_vit_jax.training.recipe import Recipe
from robust_vit_jax.training.state import TrainState, from_items


def initial_state(model: Classifier, recipe: Recipe, resumed: Restored | None = None) -> TrainState:
    step = resumed.checkpoint.step if resumed else 0
    skipped = resumed.checkpoint.metadata.get("skipped_steps", 0) if resumed else 0
    opt_state = recipe.optimizer.init(model.params)
    average = None
    if recipe.ema_decay:  # A checkpoint's model is the average. The step consumes both.
        average = model if resumed else jax.tree.map(jnp.copy, model)
    state = TrainState(jnp.int32(step), model, opt_state, jnp.int32(skipped), jnp.int32(0), average)
    return from_items(state, resumed.rest) if resumed else state


def lacks_score(experiment: Experiment, resumed: Restored | None) -> bool:
    """Whether the run stopped after an epoch was saved, and before it was scored."""
    if not (resumed and len(experiment.holdout)):
        return False
    checkpoint = resumed.checkpoint
    return checkpoint.step % experiment.steps_per_epoch == 0 and checkpoint.score is None


def _checkpoint_facts(
    experiment: Experiment, model: Classifier, resumed: Restored | None
) -> dict[str, Any]:
    config = experiment.config
    # Under `auto`, a run that moves to another device may change its precision.
    earlier = resumed.checkpoint.metadata.get("precisions", ["not recorded"]) if resumed else []
    return {
        **describe_model(model),
        "threat": config.threat.to_dict(),
        "data_fingerprint": experiment.dataset.fingerprint,
        "extra_fingerprint": experiment.extra_fingerprint,
        "config": config.to_dict(),
        "precisions": sorted({*earlier, chosen_precision(config, experiment.mesh)}),
    }


def fit(
    experiment: Experiment, workdir: Workdir, model: Classifier, resumed: Restored | None
) -> None:
    """Trains to the last epoch, or saves and raises on a signal. Consumes the model's arrays."""
    config, mesh = experiment.config, experiment.mesh
    steps = range(resumed.checkpoint.step if resumed else 0, experiment.total_steps)
    recipe = make_recipe(config, experiment.steps_per_epoch, mesh, experiment.own.objective)
    facts = _checkpoint_facts(experiment, model, resumed)
    model = model.replace(provenance=Provenance())  # Its warnings are not for every epoch.
    model = guarded(for_training(model, config, mesh), config, mesh)
    state = initial_state(model, recipe, resumed)
    state = place(state, state_shardings(state, mesh, config.shard_parameters))
    recipe = replicate(recipe, mesh)

    started = time.perf_counter()
    train_step = compile_steps(config, mesh, state, recipe, steps)
    log.info("Compiled the training step in %.1f s.", time.perf_counter() - started)

    unreadable, unscored = experiment.unreadable(), lacks_score(experiment, resumed)
    earlier = resumed.found if resumed else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(interruption.deferred_signals())
        keeper = Keeper(experiment, workdir, recipe, facts, steps, earlier, unscored, stack)
        batches = experiment.training_batches(model, steps, unreadable)
        stack.callback(batches.close)
        if unscored:
            keeper.save(steps.start, state)
        for step in range(steps.start + 1, steps.stop + 1):
            try:
                batch = next(batches)
            except (UserError, RuntimeError):  # Unreadable images, or a worker that died.
                keeper.save_what_there_is(step - 1, state)
                raise
            state, metrics = train_step(step - 1, state, *batch)
            if unreadable.reasons:
                metrics["unreadable_images"] = np.int32(len(unreadable.reasons))
            keeper.after_step(step, state, metrics)
        keeper.finish()
