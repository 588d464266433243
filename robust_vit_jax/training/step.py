"""One training step, with its settings: Algorithm 1 of Mo et al., 2022, arXiv 2210.07540."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from robust_vit_jax.attacks.prm import apply_patch_mask
from robust_vit_jax.models.classifier import Classifier, with_rounded_kernels
from robust_vit_jax.runtime.chunks import in_chunks, mean_over_chunks
from robust_vit_jax.threat import Threat
from robust_vit_jax.training.attacks import AttackInputs, TrainingAttack
from robust_vit_jax.training.awp import WeightPerturbation
from robust_vit_jax.training.mixing import Mixing, mix
from robust_vit_jax.training.objectives import Objective, attack_gradient, training_gradient
from robust_vit_jax.training.optimizer import ramp
from robust_vit_jax.training.state import TrainState, advance
from robust_vit_jax.training.warmup import Warmup

_MOST_SHARES = 2**24  # 64 MiB
Metrics = dict[str, jax.Array]


class StepSettings(struct.PyTreeNode):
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
    attack: TrainingAttack = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)
    shard_parameters: bool = struct.field(pytree_node=False, default=False)
    chunks: int = struct.field(pytree_node=False, default=1)  # of the batch, in the attack
    accumulation: int = struct.field(pytree_node=False, default=1)  # and in the loss
    eps_steps: int = struct.field(pytree_node=False, default=0)
    label_smoothing: float = struct.field(pytree_node=False, default=0.0)
    awp: WeightPerturbation = struct.field(pytree_node=False, default=WeightPerturbation())
    ema_decay: float = struct.field(pytree_node=False, default=0.0)
    mixing_shares: jax.Array | None = None  # see with_mixing_shares

    def after_warmup(self) -> "StepSettings":
        """The same recipe for the steps at which p is 0, with no trace of ARD or PRM."""
        return self.replace(warmup=dataclasses.replace(self.warmup, steps=0))

    def with_mixing_shares(self, steps: int) -> "StepSettings":
        """With each step's λ drawn now. In the loops that draw it, a GPU waits for its host."""
        if not (self.objective.mixes and self.mixing.happens) or steps > _MOST_SHARES:
            return self
        draw_share = jax.vmap(
            lambda key, step: self.mixing.draw_share(_keys(key, step)[0]), (None, 0)
        )
        return self.replace(mixing_shares=jax.jit(draw_share)(self.key, jnp.arange(steps)))

    def at(self, step: jax.Array) -> "StepSettings":
        """With ε and the step size as far as they have grown, over `eps_steps` steps."""
        if not self.eps_steps:
            return self
        share = ramp(step, self.eps_steps)
        threat = Threat(self.threat.norm, share * self.threat.eps)
        return self.replace(threat=threat, step_size=share * self.step_size)


class RandomSamples(NamedTuple):
    """All that is random in one step. A part that the recipe does not use is None."""

    kept: jax.Array | None  # see Mixing.draw
    start: jax.Array | None  # the attack's first δ
    skips: jax.Array | None  # see Warmup.draw_skips
    masks: jax.Array | None  # see Warmup.draw_masks
    paths: jax.Array  # the key of stochastic depth


def _keys(key: jax.Array, step: jax.Array) -> jax.Array:
    return jax.random.split(jax.random.fold_in(key, step), 5)


def draw_samples(
    settings: StepSettings, step: jax.Array, shape: tuple[int, ...], blocks: int
) -> RandomSamples:
    """The draws for images of `shape`. They depend on the seed and the step alone."""
    keys, objective, warmup = _keys(settings.key, step), settings.objective, settings.warmup
    share = None if settings.mixing_shares is None else settings.mixing_shares[step]
    kept = settings.mixing.draw(keys[0], shape[1], shape[2], share) if objective.mixes else None
    if objective.start is None:
        return RandomSamples(kept, None, None, None, keys[4])
    return RandomSamples(
        kept,
        objective.start(settings.threat, keys[1], shape),
        warmup.draw_skips(keys[2], step, settings.attack_steps, blocks),
        warmup.draw_masks(keys[3], step, settings.attack_steps, shape[0]),
        keys[4],
    )


def initial_state(model: Classifier, settings: StepSettings) -> TrainState:
    """Returns the state before the first step. The first step consumes the model's arrays."""
    average = jax.tree.map(jnp.copy, model) if settings.ema_decay else None
    step, skipped, in_a_row = (jnp.int32(0) for _ in range(3))
    return TrainState(
        step, model, settings.optimizer.init(model.params), skipped, in_a_row, average
    )


def attack(
    model: Classifier, x: jax.Array, y: jax.Array, settings: StepSettings, samples: RandomSamples
) -> jax.Array:
    """The perturbation δ that the attack finds, weakened by ARD and PRM, in evaluation mode."""
    threat, model = settings.threat, with_rounded_kernels(model)
    target_of = functools.partial(settings.objective.attack_target, model)
    target = in_chunks(target_of, settings.chunks, x, y)

    def loss_and_gradient(delta: jax.Array, masks: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        skip, patch_mask = masks
        if patch_mask is not None:
            delta = apply_patch_mask(patch_mask, delta)
        measure = functools.partial(attack_gradient, model, skip)
        loss, gradient = in_chunks(measure, settings.chunks, x + delta, target)
        return delta, loss, gradient

    assert samples.start is not None
    start, masks = threat.project(samples.start, x), (samples.skips, samples.masks)
    steps, size = settings.attack_steps, settings.step_size
    return settings.attack.run(
        AttackInputs(loss_and_gradient, start, x, threat, steps, size, masks)
    )


def update(
    state: TrainState,
    x: jax.Array,
    labels: jax.Array,
    settings: StepSettings,
    samples: RandomSamples,
) -> tuple[TrainState, Metrics]:
    """Mix, attack, take the loss, clip, descend. x is float[batch, h, w, c] in [0, 1]."""
    model = state.model
    y = jax.nn.one_hot(labels, model.num_classes)
    if samples.kept is not None:
        x, y = mix(x, y, samples.kept)
    x_adv = x if samples.start is None else x + attack(model, x, y, settings, samples)
    batch = x, x_adv, optax.smooth_labels(y, settings.label_smoothing), jnp.arange(len(x))

    def measure(params: Any) -> Any:
        at = model.replace(params=params)
        part = functools.partial(
            training_gradient, settings.objective, settings.beta, at, samples.paths
        )
        # Over every device and every part of the batch, so that clipping sees the global mean.
        return mean_over_chunks(part, settings.accumulation, model.batch_stats, *batch)

    params = settings.awp.apply(model.params, lambda w: measure(w)[1].gradient, state.step)
    stats, (loss, accuracy, gradient) = measure(params)

    def descend() -> tuple[Classifier, optax.OptState]:
        updates, opt_state = settings.optimizer.update(gradient, state.opt_state, model.params)
        params = optax.apply_updates(model.params, updates)
        return model.replace(params=params, batch_stats=stats), opt_state

    grad_norm = optax.tree.norm(gradient)
    after = advance(
        state, descend, jnp.isfinite(loss) & jnp.isfinite(grad_norm), settings.ema_decay
    )
    return after, {
        "loss": loss,
        "accuracy": accuracy,
        "grad_norm": grad_norm,
        "warmup_p": settings.warmup.rate(state.step),
        "skipped_steps": after.skipped,
        "skips_in_a_row": after.skips_in_a_row,
    }


def train_step(
    state: TrainState, pixels: jax.Array, labels: jax.Array, settings: StepSettings
) -> tuple[TrainState, Metrics]:
    """`update` on uint8 pixels, with this step's own ε and draws."""
    settings = settings.at(state.step)
    samples = draw_samples(settings, state.step, pixels.shape, state.model.num_blocks)
    return update(state, pixels / jnp.float32(255), labels, settings, samples)
