"""What a training step takes besides the state and the batch: the settings and the random draws."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from robust_vit_jax.data.mixing import Mixing
from robust_vit_jax.threat import Threat
from robust_vit_jax.training.objectives import Objective
from robust_vit_jax.training.optimizer import ramp
from robust_vit_jax.training.warmup import Warmup
from robust_vit_jax.training.weight_perturbation import WeightPerturbation

_MOST_SHARES = 2**24  # 64 MiB


class Recipe(struct.PyTreeNode):
    """The settings of a step. The first four and the last are traced, so they compile nothing."""

    key: jax.Array
    threat: Threat
    step_size: float
    beta: float
    attack_steps: int = struct.field(pytree_node=False)
    objective: Objective = struct.field(pytree_node=False)
    warmup: Warmup = struct.field(pytree_node=False)
    mixing: Mixing = struct.field(pytree_node=False)
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    chunks: int = struct.field(pytree_node=False, default=1)  # of the batch, in the attack
    accumulation: int = struct.field(pytree_node=False, default=1)  # and in the loss
    apgd: bool = struct.field(pytree_node=False, default=False)  # in PGD's place
    eps_steps: int = struct.field(pytree_node=False, default=0)
    label_smoothing: float = struct.field(pytree_node=False, default=0.0)
    awp: WeightPerturbation = struct.field(pytree_node=False, default=WeightPerturbation())
    ema_decay: float = struct.field(pytree_node=False, default=0.0)
    mixing_shares: jax.Array | None = None  # see with_mixing_shares

    def after_warmup(self) -> "Recipe":
        """The same recipe for the steps at which p is 0, with no trace of ARD or PRM."""
        return self.replace(warmup=dataclasses.replace(self.warmup, steps=0))

    def with_mixing_shares(self, steps: int) -> "Recipe":
        """With each step's λ drawn now. In the loops that draw it, a GPU waits for its host."""
        if not (self.objective.mixes and self.mixing.happens) or steps > _MOST_SHARES:
            return self
        draw_share = jax.vmap(
            lambda key, step: self.mixing.draw_share(_keys(key, step)[0]), (None, 0)
        )
        return self.replace(mixing_shares=jax.jit(draw_share)(self.key, jnp.arange(steps)))

    def at(self, step: jax.Array) -> "Recipe":
        """With ε and the step size as far as they have grown, over `eps_steps` steps."""
        if not self.eps_steps:
            return self
        share = ramp(step, self.eps_steps)
        threat = Threat(self.threat.norm, share * self.threat.eps)
        return self.replace(threat=threat, step_size=share * self.step_size)


class Draws(NamedTuple):
    """All that is random in one step. A part that the recipe does not use is None."""

    kept: jax.Array | None  # see Mixing.draw
    start: jax.Array | None  # the attack's first δ
    skips: jax.Array | None  # see Warmup.draw_skips
    masks: jax.Array | None  # see Warmup.draw_masks
    paths: jax.Array  # the key of stochastic depth


def _keys(key: jax.Array, step: jax.Array) -> jax.Array:
    return jax.random.split(jax.random.fold_in(key, step), 5)


def draw(recipe: Recipe, step: jax.Array, shape: tuple[int, ...], blocks: int) -> Draws:
    """The draws for images of `shape`. They depend on the seed and the step alone."""
    keys, objective, warmup = _keys(recipe.key, step), recipe.objective, recipe.warmup
    share = None if recipe.mixing_shares is None else recipe.mixing_shares[step]
    kept = recipe.mixing.draw(keys[0], shape[1], shape[2], share) if objective.mixes else None
    if objective.start is None:
        return Draws(kept, None, None, None, keys[4])
    return Draws(
        kept,
        objective.start(recipe.threat, keys[1], shape),
        warmup.draw_skips(keys[2], step, recipe.attack_steps, blocks),
        warmup.draw_masks(keys[3], step, recipe.attack_steps, shape[0]),
        keys[4],
    )
