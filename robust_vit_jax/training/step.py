"""One training step, with its settings: Algorithm 1 of Mo et al., 2022, arXiv 2210.07540."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from robust_vit_jax.attacks.for_training import AttackInputs
from robust_vit_jax.attacks.own_signature import OwnAttack
from robust_vit_jax.attacks.prm import apply_patch_mask
from robust_vit_jax.attacks.weakening import weakened
from robust_vit_jax.models.classifier import Classifier, with_rounded_kernels
from robust_vit_jax.runtime.chunks import in_chunks, mean_over_chunks
from robust_vit_jax.threat import Threat
from robust_vit_jax.training.attacks import TrainingAttack
from robust_vit_jax.training.awp import WeightPerturbation
from robust_vit_jax.training.mixing import Mixing, mix
from robust_vit_jax.training.objectives import Objective, attack_gradient, training_gradient
from robust_vit_jax.training.optimizer import ramp
from robust_vit_jax.training.own_attack import AttackCall
from robust_vit_jax.training.state import TrainState, advance
from robust_vit_jax.training.warmup import Warmup

_MOST_LAMBDAS = 2**24  # That many values of λ take 64 MiB.
Metrics = dict[str, jax.Array]


class StepSettings(struct.PyTreeNode):
    """The settings of a training step. Changing a traced one causes no recompilation.

    Attributes:
        key: the random key from which each step's keys derive. It is traced.
        threat: the threat model of the attack. Its radius is traced.
        step_size: the step size of the attack. It is traced.
        beta: the weight of the KL term in TRADES and MART. It is traced.
        attack_steps: the number of iterations of the attack.
        objective: the training method.
        warmup: the schedule of ARD and PRM.
        mixing: the settings of mixup and CutMix.
        optimizer: the optimiser, with its gradient clipping and learning rate schedule.
        attack: the training attack.
        batch_size: the number of images in a step, over all devices.
        shard_parameters: whether the kernels are split over the devices.
        chunks: the number of micro-batches in the attack.
        accumulation: the number of micro-batches in the training loss.
        eps_delay: the number of steps before ε and the step size start to grow from 0.
        eps_steps: the number of steps over which they then grow to their full values.
        label_smoothing: the weight of the uniform distribution in the targets.
        awp: the settings of adversarial weight perturbation.
        ema_decay: the decay of the weights' moving average, or 0 for none.
        keeps_initial: whether the state keeps the model as it was before the first step.
        own_attack: a user's function, which runs in place of `attack`.
        mixing_lambdas: each step's mixing weight λ, if it was sampled beforehand. It is traced.
    """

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
    chunks: int = struct.field(pytree_node=False, default=1)
    accumulation: int = struct.field(pytree_node=False, default=1)
    eps_delay: int = struct.field(pytree_node=False, default=0)
    eps_steps: int = struct.field(pytree_node=False, default=0)
    label_smoothing: float = struct.field(pytree_node=False, default=0.0)
    awp: WeightPerturbation = struct.field(pytree_node=False, default=WeightPerturbation())
    ema_decay: float = struct.field(pytree_node=False, default=0.0)
    keeps_initial: bool = struct.field(pytree_node=False, default=False)
    own_attack: OwnAttack | None = struct.field(pytree_node=False, default=None)
    mixing_lambdas: jax.Array | None = None

    def after_warmup(self) -> "StepSettings":
        """Returns the settings for the steps at which p is 0, which compile without ARD or PRM."""
        return self.replace(warmup=dataclasses.replace(self.warmup, steps=0))

    def with_mixing_lambdas(self, steps: int) -> "StepSettings":
        """Returns the settings with the mixing weight λ of every step sampled in advance.

        Sampling λ within the step takes loops in which a GPU waits for its host.
        """
        if not (self.objective.mixes and self.mixing.enabled) or steps > _MOST_LAMBDAS:
            return self

        def sample(key: jax.Array, step: jax.Array) -> jax.Array:
            return self.mixing.sample_lambda(_keys(key, step)[0])

        sample_all = jax.jit(jax.vmap(sample, (None, 0)))
        return self.replace(mixing_lambdas=sample_all(self.key, jnp.arange(steps)))

    def at(self, step: jax.Array) -> "StepSettings":
        """Returns the settings with ε and the step size as far as they have grown by that step."""
        if not self.eps_steps:
            return self
        fraction = jnp.maximum(ramp(step - self.eps_delay, self.eps_steps), 0)
        threat = Threat(self.threat.norm, fraction * self.threat.eps)
        return self.replace(threat=threat, step_size=fraction * self.step_size)


class RandomSamples(NamedTuple):
    """The random samples of one step. Any that the step settings do not use is None.

    Attributes:
        kept: the weight that each pixel keeps under mixup or CutMix, from `Mixing.sample`.
        start: the attack's initial δ.
        skips: the blocks whose attention gradient ARD drops, from `Warmup.sample_skips`.
        masks: PRM's patch masks, from `Warmup.sample_masks`.
        paths: the random key of stochastic depth.
    """

    kept: jax.Array | None
    start: jax.Array | None
    skips: jax.Array | None
    masks: jax.Array | None
    paths: jax.Array


def _keys(key: jax.Array, step: jax.Array) -> jax.Array:
    return jax.random.split(jax.random.fold_in(key, step), 5)


def random_samples(
    settings: StepSettings, step: jax.Array, shape: tuple[int, ...], blocks: int
) -> RandomSamples:
    """Returns a step's random samples for a batch of that shape, from the seed and step alone."""
    keys, objective, warmup = _keys(settings.key, step), settings.objective, settings.warmup
    lam = None if settings.mixing_lambdas is None else settings.mixing_lambdas[step]
    kept = settings.mixing.sample(keys[0], shape[1], shape[2], lam) if objective.mixes else None
    if objective.start is None:
        return RandomSamples(kept, None, None, None, keys[4])
    return RandomSamples(
        kept,
        objective.start(settings.threat, keys[1], shape),
        warmup.sample_skips(keys[2], step, settings.attack_steps, blocks),
        warmup.sample_masks(keys[3], step, settings.attack_steps, shape[0]),
        keys[4],
    )


def initial_state(model: Classifier, settings: StepSettings) -> TrainState:
    """Returns the state before the first step. The first step consumes the model's arrays."""
    wanted = settings.ema_decay, settings.keeps_initial
    average, initial = (jax.tree.map(jnp.copy, model) if kept else None for kept in wanted)
    step, skipped, in_a_row = (jnp.int32(0) for _ in range(3))
    opt_state = settings.optimizer.init(model.params)
    return TrainState(step, model, opt_state, skipped, in_a_row, average, initial)


def attack(
    model: Classifier, x: jax.Array, y: jax.Array, settings: StepSettings, samples: RandomSamples
) -> jax.Array:
    """Returns the δ that the attack finds, weakened by ARD and PRM. The model is in eval mode."""
    threat, model = settings.threat, settings.objective.outputs_of(with_rounded_kernels(model))
    target_of = functools.partial(settings.objective.attack_target, model)
    target = in_chunks(target_of, settings.chunks, x, y)

    def loss_and_gradient(delta: jax.Array, masks: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        skip, patch_mask = masks
        if patch_mask is not None:
            delta = apply_patch_mask(patch_mask, delta)
        measure = functools.partial(attack_gradient, settings.objective, model, skip)
        loss, gradient = in_chunks(measure, settings.chunks, x + delta, target)
        return delta, loss, gradient

    assert samples.start is not None
    assert settings.attack.run is not None
    start, masks = threat.project(samples.start, x), (samples.skips, samples.masks)
    steps, size = settings.attack_steps, settings.step_size
    inputs = AttackInputs(loss_and_gradient, start, x, threat, steps, size, masks)
    return settings.attack.run(inputs)


def own_attack(
    model: Classifier, x: jax.Array, y: jax.Array, settings: StepSettings, step: jax.Array
) -> jax.Array:
    """Returns the δ that the user's attack finds, as `attack` does. It gets each micro-batch."""
    model, keys, batch = with_rounded_kernels(model), _keys(settings.key, step), len(x)
    function, warmup = settings.own_attack, settings.warmup

    def micro_batch(x: jax.Array, y: jax.Array, rows: jax.Array) -> jax.Array:
        def samples(iteration: jax.Array) -> tuple[jax.Array | None, jax.Array | None]:
            skip, mask = warmup.sample_for(iteration, keys[2:4], step, model.num_blocks, batch)
            return skip, mask if mask is None or len(mask) in (1, len(rows)) else mask[rows]

        assert function is not None
        key, target = jax.random.fold_in(keys[1], rows[0]), settings.objective.attack_target
        call = AttackCall(function, x, y, target(model, x, y), key, settings.threat)
        if not warmup.steps:
            return call(model) - x
        delta = weakened(call, model, x, model.num_blocks * warmup.ard, samples) - x
        # ARD can make a gradient zero, and an attack that divides by its length then returns NaN.
        return jnp.where(jnp.isnan(delta) & (warmup.ard & (warmup.rate(step) > 0)), 0, delta)

    delta = in_chunks(micro_batch, settings.accumulation, x, y, jnp.arange(batch))
    return settings.threat.project(delta, x)


def update(
    state: TrainState,
    x: jax.Array,
    labels: jax.Array,
    settings: StepSettings,
    samples: RandomSamples,
) -> tuple[TrainState, Metrics]:
    """Mixes the batch, attacks it, and takes one clipped gradient step on the training loss.

    Returns the new state and the step's metrics. x is float[batch, height, width, channels] in [0,
    1].
    """
    model = state.model
    if settings.objective.labelled:
        y = jax.nn.one_hot(labels, model.num_classes)
    else:
        assert state.initial is not None
        y = in_chunks(settings.objective.outputs_of(state.initial), settings.chunks, x)
    if samples.kept is not None:
        x, y = mix(x, y, samples.kept)
    if settings.own_attack is not None:
        x_adv = x + own_attack(model, x, y, settings, state.step)
    else:
        x_adv = x if samples.start is None else x + attack(model, x, y, settings, samples)
    batch = x, x_adv, optax.smooth_labels(y, settings.label_smoothing), jnp.arange(len(x))

    def measure(params: Any) -> Any:
        arguments = settings.objective, settings.beta, model.replace(params=params), samples.paths
        micro_batch = functools.partial(training_gradient, *arguments)
        # The mean is over all devices and micro-batches, so that clipping sees the global gradient.
        return mean_over_chunks(micro_batch, settings.accumulation, model.batch_stats, *batch)

    params = settings.awp.apply(model.params, lambda w: measure(w)[1].gradient, state.step)
    stats, (loss, accuracy, gradient) = measure(params)

    def descend() -> tuple[Classifier, optax.OptState]:
        updates, opt_state = settings.optimizer.update(gradient, state.opt_state, model.params)
        params = optax.apply_updates(model.params, updates)
        return model.replace(params=params, batch_stats=stats), opt_state

    grad_norm = optax.tree.norm(gradient)
    finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
    after = advance(state, descend, finite, settings.ema_decay)
    return after, {
        "loss": loss,
        **({"accuracy": accuracy} if settings.objective.labelled else {}),
        "grad_norm": grad_norm,
        "warmup_p": settings.warmup.rate(state.step),
        "skipped_steps": after.skipped,
    }


def train_step(
    state: TrainState, pixels: jax.Array, labels: jax.Array, settings: StepSettings
) -> tuple[TrainState, Metrics]:
    """Runs `update` on uint8 pixels, with the ε and the random samples of the current step."""
    settings = settings.at(state.step)
    samples = random_samples(settings, state.step, pixels.shape, state.model.num_blocks)
    return update(state, pixels / jnp.float32(255), labels, settings, samples)
