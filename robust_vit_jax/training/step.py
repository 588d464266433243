"""One training step: Algorithm 1 of Mo et al., 2022, arXiv 2210.07540."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from robust_vit_jax.attacks.patch_mask import apply_patch_mask
from robust_vit_jax.classifier import Classifier, TrainingMode, with_rounded_kernels
from robust_vit_jax.data.mixing import mix
from robust_vit_jax.devices import in_chunks, replicated, split_by_example
from robust_vit_jax.training.objectives import cross_entropy
from robust_vit_jax.training.recipe import Draws, Recipe, TrainState, draw

Metrics = dict[str, jax.Array]


def attack(
    model: Classifier, x: jax.Array, y: jax.Array, recipe: Recipe, draws: Draws
) -> jax.Array:
    """The perturbation δ that PGD finds, weakened by ARD and PRM, in evaluation mode."""
    threat, model = recipe.threat, with_rounded_kernels(model)
    target = recipe.objective.attack_target(model, x, y)

    def pgd_step(delta: jax.Array, drawn: tuple[jax.Array | None, ...]) -> tuple[jax.Array, None]:
        skip, mask = drawn
        if mask is not None:
            delta = apply_patch_mask(mask, delta)
        input_gradient = jax.grad(lambda x, t: cross_entropy(model(x, skip), t).sum())
        gradient = in_chunks(input_gradient, recipe.chunks, x + delta, target)
        return threat.project(threat.step(delta, gradient, recipe.step_size), x), None

    assert draws.start is not None
    start = threat.project(draws.start, x)
    return jax.lax.scan(pgd_step, start, (draws.skips, draws.masks), recipe.attack_steps)[0]


def update(
    state: TrainState, x: jax.Array, labels: jax.Array, recipe: Recipe, draws: Draws
) -> tuple[TrainState, Metrics]:
    """Mix, attack, take the loss, clip, descend. x is float[batch, h, w, c] in [0, 1]."""
    model = state.model
    y = jax.nn.one_hot(labels, model.num_classes)
    if draws.kept is not None:
        x, y = mix(x, y, draws.kept)
    x_adv = x if draws.start is None else x + attack(model, x, y, recipe, draws)

    def mean_loss(params: Any) -> tuple[jax.Array, tuple[jax.Array, Any]]:
        training = TrainingMode(model.replace(params=params), draws.paths)
        losses, logits = recipe.objective.loss(training, x, x_adv, y, jnp.asarray(recipe.beta))
        return losses.mean(), (logits, training.model.batch_stats)

    (loss, (logits, stats)), gradient = jax.value_and_grad(mean_loss, has_aux=True)(model.params)
    updates, opt_state = recipe.optimizer.update(gradient, state.opt_state, model.params)
    model = model.replace(params=optax.apply_updates(model.params, updates), batch_stats=stats)
    return TrainState(state.step + 1, model, opt_state), {
        "loss": loss,
        "accuracy": 100 * jnp.mean(logits.argmax(axis=-1) == y.argmax(axis=-1)),
        "grad_norm": optax.tree.norm(gradient),
        "warmup_p": recipe.warmup.rate(state.step),
    }


def train_step(
    state: TrainState, pixels: jax.Array, labels: jax.Array, recipe: Recipe
) -> tuple[TrainState, Metrics]:
    """`update` on uint8 pixels, with this step's own draws."""
    draws = draw(recipe, state.step, pixels.shape, state.model.num_blocks)
    return update(state, pixels / jnp.float32(255), labels, recipe, draws)


def jit_train_step(mesh: Mesh) -> jax.stages.Wrapped:
    """`train_step` with the batch split over the mesh. It consumes the state that it is given."""
    whole, split = replicated(mesh), split_by_example(mesh)
    return jax.jit(
        train_step, in_shardings=(whole, split, split, whole), out_shardings=whole, donate_argnums=0
    )
