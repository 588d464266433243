"""Builds the training step from a config: its settings, layout, precision and attention."""

import dataclasses

import jax
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.config.derived import (
    configured_network,
    loss_depends_on_micro_batches,
    mask_patch_size,
    rising_epochs,
)
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.custom import CUSTOM
from robust_vit_jax.models.network import Network
from robust_vit_jax.models.parts import named_parts
from robust_vit_jax.models.tuning import for_devices, verified
from robust_vit_jax.runtime.chunks import chunk_count
from robust_vit_jax.runtime.devices import fastest_precision, platform_of
from robust_vit_jax.threat import Threat
from robust_vit_jax.training import optimizer as optimizers
from robust_vit_jax.training.attacks import TRAINING_ATTACKS, TrainingAttack
from robust_vit_jax.training.awp import WeightPerturbation
from robust_vit_jax.training.mixing import Mixing
from robust_vit_jax.training.objectives import OBJECTIVES, Objective, UserLoss, with_user_loss
from robust_vit_jax.training.step import StepSettings
from robust_vit_jax.training.warmup import Warmup


def build_step_settings(
    config: ConfigDict,
    steps_per_epoch: int,
    mesh: Mesh,
    loss: UserLoss | None = None,
    network: Network | None = None,
) -> StepSettings:
    """Returns the config's step settings, with epochs converted to steps.

    `loss` is the user's. `network` is the one that is trained, and by default the config's.
    """
    configured = configured_network(config)
    network = network or configured
    assert network is not None
    # A named model's micro-batches follow from the config alone, as they did when a run began.
    tokens = (configured or network).tokens
    warmup, eps, attack = config.warmup, config.threat.eps, TRAINING_ATTACKS[config.attack.name]
    has_warmup = config.method != "natural" and (warmup.ard or warmup.prm)
    micro_batch = config.batch_size // config.accumulation
    chunks = config.accumulation * chunk_count(mesh, micro_batch, tokens)
    whole_micro_batches = loss_depends_on_micro_batches(config, network)
    settings = StepSettings(
        key=jax.random.split(jax.random.key(config.seed))[1],
        threat=Threat(config.threat.norm, attack.reach * eps),
        step_size=config.attack.step_size if attack.takes_step_size else eps,
        beta=config.beta,
        attack_steps=config.attack.steps,
        objective=_objective(config.method, attack, loss),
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
        eps_steps=round(warmup.eps_epochs * steps_per_epoch),
        label_smoothing=config.label_smoothing,
        awp=WeightPerturbation(config.awp.gamma, round(config.awp.after_epochs * steps_per_epoch)),
        ema_decay=config.ema_decay,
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
    network = network.clone(frozen=named_parts(network, settings.freeze))
    return optimizers.with_rates_by_part(optimizer, network, settings.layer_decay)


def _schedule(config: ConfigDict, steps_per_epoch: int) -> optax.Schedule:
    settings, rising = config.optimizer, round(rising_epochs(config) * steps_per_epoch)
    if settings.schedule == "drops":
        drops = [epoch * steps_per_epoch for epoch in settings.lr_drops]
        return optimizers.with_warmup(optimizers.step_schedule(settings.lr, drops), rising)
    falling = {"cosine": optimizers.cosine_schedule, "cyclic": optimizers.linear_schedule}
    span = rising, config.epochs * steps_per_epoch
    schedule = falling[settings.schedule](settings.lr, settings.final_lr, *span)
    return optimizers.with_warmup(schedule, rising)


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
    return fastest_precision()


def for_training(model: Classifier, config: ConfigDict, mesh: Mesh) -> Classifier:
    """Returns the model as the training step computes it on those devices, which need not exist."""
    network = for_devices(
        model.network, mesh, chosen_precision(config, mesh), chosen_layout(config, mesh)
    )
    frozen = named_parts(model.network, config.optimizer.freeze)
    return model.replace(network=network.clone(remat=config.remat, frozen=frozen))


def with_verified_attention(model: Classifier, config: ConfigDict, mesh: Mesh) -> Classifier:
    """Returns the model with its fused attention only if that works at the micro-batch size."""
    micro_batch = config.batch_size // config.accumulation // mesh.size
    return model.replace(network=verified(model.network, micro_batch))
