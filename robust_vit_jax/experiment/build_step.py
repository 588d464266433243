"""Builds the training step from a config: its settings, layout, precision and attention."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.config.derived import (
    configured_network,
    keeps_initial_model,
    loss_depends_on_micro_batches,
    mask_patch_size,
    rising_epochs,
    uses_labels,
)
from robust_vit_jax.experiment.user_code import NO_USER_CODE, UserCode
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.custom import CUSTOM
from robust_vit_jax.models.network import Network
from robust_vit_jax.models.parts import named_parts
from robust_vit_jax.models.tuning import for_devices, verified
from robust_vit_jax.runs.checkpoints import Restored
from robust_vit_jax.runtime.chunks import chunk_count
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.devices import fastest_precision, place, platform_of, replicate
from robust_vit_jax.threat import Threat
from robust_vit_jax.training import optimizer as optimizers
from robust_vit_jax.training.attacks import TrainingAttack, training_attack
from robust_vit_jax.training.awp import WeightPerturbation
from robust_vit_jax.training.mixing import Mixing
from robust_vit_jax.training.objectives import (
    OBJECTIVES,
    Objective,
    UserLoss,
    with_prior,
    with_user_loss,
)
from robust_vit_jax.training.sharding import compile_steps, state_shardings
from robust_vit_jax.training.state import TrainState, from_items
from robust_vit_jax.training.step import StepSettings, initial_state
from robust_vit_jax.training.warmup import Warmup


def compile_training(
    config: ConfigDict,
    model: Classifier,
    resumed: Restored | None,
    steps: range,
    mesh: Mesh,
    code: UserCode,
    prior: np.ndarray | None = None,
) -> tuple[TrainState, Callable[..., tuple[TrainState, Any]]]:
    """Returns the state on the devices, and the compiled step for the rest of the run.

    `prior` is how common each class is, if training is to make up for that.
    """
    settings = build_step_settings(config, steps.stop // config.epochs, mesh, code, model.network)
    if prior is not None:
        settings = settings.replace(objective=with_prior(settings.objective, prior))
    model = with_verified_attention(for_training(model, config, mesh), config, mesh)
    if resumed:
        skipped = resumed.checkpoint.metadata["skipped_steps"]
        opt_state = settings.optimizer.init(model.params)
        state = from_items(model, opt_state, steps.start, skipped, resumed.rest)
    else:
        state = initial_state(model, settings)
    state = place(state, state_shardings(state, mesh, config.shard_parameters))
    started = time.perf_counter()
    train_step = compile_steps(mesh, state, replicate(settings, mesh), steps)
    log.info("Compiled the training step in %.1f s.", time.perf_counter() - started)
    return state, train_step


def build_step_settings(
    config: ConfigDict,
    steps_per_epoch: int,
    mesh: Mesh,
    code: UserCode = NO_USER_CODE,
    network: Network | None = None,
) -> StepSettings:
    """Returns the config's step settings, with epochs converted to steps.

    `network` is the one that is trained, and by default the config's.
    """
    network = network or configured_network(config)
    assert network is not None
    warmup, eps, attack = config.warmup, config.threat.eps, training_attack(config.attack.name)
    has_warmup = config.method != "natural" and (warmup.ard or warmup.prm)
    micro_batch = config.batch_size // config.accumulation
    chunks = config.accumulation * chunk_count(mesh, micro_batch, network.tokens)
    whole_micro_batches = loss_depends_on_micro_batches(config, network)
    settings = StepSettings(
        key=jax.random.split(jax.random.key(config.seed))[1],
        threat=Threat(config.threat.norm, attack.reach * eps),
        step_size=config.attack.step_size if attack.takes_step_size else eps,
        beta=config.beta,
        attack_steps=config.attack.steps,
        objective=_objective(config.method, attack, code.objective),
        warmup=Warmup(
            steps=round(warmup.epochs * steps_per_epoch) if has_warmup else 0,
            ard=warmup.ard,
            prm=warmup.prm,
            grid=config.data.image_size // mask_patch_size(config, network),
            draws=warmup.draws,
        ),
        mixing=Mixing(config.mix.prob, config.mix.mixup_alpha, config.mix.cutmix_alpha),
        optimizer=_optimizer(config, steps_per_epoch, network),
        attack=attack,
        batch_size=config.batch_size,
        shard_parameters=config.shard_parameters,
        chunks=chunks,
        accumulation=config.accumulation if whole_micro_batches else chunks,
        eps_delay=round(warmup.eps_delay * steps_per_epoch),
        eps_steps=round(warmup.eps_epochs * steps_per_epoch),
        label_smoothing=config.label_smoothing,
        awp=WeightPerturbation(config.awp.gamma, round(config.awp.after_epochs * steps_per_epoch)),
        ema_decay=config.ema_decay,
        keeps_initial=keeps_initial_model(config),
        own_attack=code.attack,
    )
    if chosen_layout(config, mesh) == "cpu":
        return settings
    return settings.with_mixing_lambdas(config.epochs * steps_per_epoch)


def _objective(method: str, attack: TrainingAttack, loss: UserLoss | None) -> Objective:
    """Returns the method's objective, with the attack's random start and any loss of the user's."""
    objective = OBJECTIVES[method]
    # TRADES keeps its small starting noise, since its gradient at x is zero. So does MART.
    if objective.start is Threat.sample or (objective.start and attack.always_starts):
        objective = dataclasses.replace(objective, start=attack.start)
    return with_user_loss(objective, loss) if loss else objective


def _optimizer(
    config: ConfigDict, steps_per_epoch: int, network: Network
) -> optax.GradientTransformation:
    settings, schedule = config.optimizer, _schedule(config, steps_per_epoch)
    decay_and_clip = settings.weight_decay, settings.clip_norm
    if settings.name == "adamw":
        betas = settings.momentum, settings.beta2
        optimizer = optimizers.clipped_adamw(schedule, betas, *decay_and_clip)
    else:
        momentum, nesterov = settings.momentum, settings.nesterov
        optimizer = optimizers.clipped_sgd(schedule, momentum, *decay_and_clip, nesterov)
    network = network.clone(frozen=_frozen_parts(config, network))
    return optimizers.with_rates_by_part(optimizer, network, settings.layer_decay)


def _frozen_parts(config: ConfigDict, network: Network) -> tuple[str, ...]:
    # Without labels the head gets no gradient, and weight decay would only shrink it.
    head = () if uses_labels(config) else ("head",)
    return named_parts(network, (*config.optimizer.freeze, *head))


def _schedule(config: ConfigDict, steps_per_epoch: int) -> optax.Schedule:
    settings, rising = config.optimizer, round(rising_epochs(config) * steps_per_epoch)
    lr, final_lr, end = settings.lr, settings.final_lr, config.epochs * steps_per_epoch
    falling = max(end - rising, 1)
    if settings.schedule == "drops":
        drops = [round(epoch * steps_per_epoch) for epoch in settings.lr_drops]
        schedule = optax.piecewise_constant_schedule(lr, {s: 0.1 ** drops.count(s) for s in drops})
    elif settings.schedule == "cosine":
        schedule = optax.warmup_cosine_decay_schedule(lr, lr, rising, rising + falling, final_lr)
    else:  # After the warm-up, a line makes one triangular cycle (Smith, 2017, arXiv 1506.01186).
        schedule = optax.linear_schedule(lr, final_lr, falling, transition_begin=rising)
    # The warm-up is a factor, so that a drop within it takes effect.
    return (lambda step: schedule(step) * optimizers.ramp(step, rising)) if rising else schedule


def chosen_layout(config: ConfigDict, mesh: Mesh) -> str:
    """Returns the layout for those devices: `config.layout`, with `auto` resolved."""
    if config.layout != "auto":
        return str(config.layout)
    return "cpu" if platform_of(mesh) == "cpu" else "accelerator"


def chosen_precision(config: ConfigDict, mesh: Mesh) -> str:
    """Returns the training precision for those devices. A user's module counts as float32."""
    if config.model.name == CUSTOM:
        return "float32"
    if config.precision != "auto":
        return str(config.precision)
    # A CPU with the accelerator's layout imitates an accelerator, however slow that is.
    if platform_of(mesh) == "cpu" and config.layout == "accelerator":
        return "bfloat16"
    return fastest_precision(mesh)


def for_training(model: Classifier, config: ConfigDict, mesh: Mesh) -> Classifier:
    """Returns the model as the training step computes it on those devices, which need not exist."""
    network = for_devices(
        model.network, mesh, chosen_precision(config, mesh), chosen_layout(config, mesh)
    )
    frozen = _frozen_parts(config, model.network)
    return model.replace(network=network.clone(remat=config.remat, frozen=frozen))


def with_verified_attention(model: Classifier, config: ConfigDict, mesh: Mesh) -> Classifier:
    """Returns the model with its fused attention only if that works at the micro-batch size."""
    micro_batch = config.batch_size // config.accumulation // mesh.size
    return model.replace(network=verified(model.network, micro_batch))
