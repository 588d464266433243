"""Assembles a step's recipe from a checked config."""

import dataclasses

import jax
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from robust_vit_jax.chunks import chunk_count
from robust_vit_jax.config import configured_network, loss_depends_on_parts, mask_patch_size
from robust_vit_jax.data.mixing import Mixing
from robust_vit_jax.threat import Threat
from robust_vit_jax.training import optimizer as optimizers
from robust_vit_jax.training.adversaries import NFGSM_REACH, nfgsm_start, no_start
from robust_vit_jax.training.layout import chosen_layout
from robust_vit_jax.training.objectives import OBJECTIVES, Objective, OwnLoss, with_own_loss
from robust_vit_jax.training.recipe import Recipe
from robust_vit_jax.training.warmup import Warmup
from robust_vit_jax.training.weight_perturbation import WeightPerturbation


def make_recipe(
    config: ConfigDict, steps_per_epoch: int, mesh: Mesh, loss: OwnLoss | None = None
) -> Recipe:
    warmup, eps, nfgsm = config.warmup, config.threat.eps, config.attack.name == "nfgsm"
    weakened = config.method != "natural" and (warmup.ard or warmup.prm)
    part, network = config.batch_size // config.accumulation, configured_network(config)
    chunks = config.accumulation * chunk_count(mesh, part, network.tokens)
    recipe = Recipe(
        key=jax.random.split(jax.random.key(config.seed))[1],
        threat=Threat(config.threat.norm, NFGSM_REACH * eps if nfgsm else eps),
        step_size=eps if nfgsm else config.attack.step_size,
        beta=config.beta,
        attack_steps=config.attack.steps,
        objective=_objective(config, loss),
        warmup=Warmup(
            steps=round(warmup.epochs * steps_per_epoch) if weakened else 0,
            ard=warmup.ard,
            prm=warmup.prm,
            grid=config.data.image_size // mask_patch_size(config),
            draws=warmup.draws,
        ),
        mixing=Mixing(config.mix.prob, config.mix.mixup_alpha, config.mix.cutmix_alpha),
        optimizer=_optimizer(config, steps_per_epoch),
        chunks=chunks,
        accumulation=config.accumulation if loss_depends_on_parts(config) else chunks,
        apgd=config.attack.name == "apgd",
        eps_steps=round(warmup.eps_epochs * steps_per_epoch),
        label_smoothing=config.label_smoothing,
        awp=WeightPerturbation(config.awp.gamma, round(config.awp.after_epochs * steps_per_epoch)),
        ema_decay=config.ema_decay,
    )
    if chosen_layout(config, mesh) == "cpu":
        return recipe
    return recipe.with_mixing_shares(config.epochs * steps_per_epoch)


def _objective(config: ConfigDict, loss: OwnLoss | None) -> Objective:
    objective = OBJECTIVES[config.method]
    if config.attack.name == "nfgsm":
        objective = dataclasses.replace(objective, start=nfgsm_start)
    # TRADES keeps its faint noise, since its gradient at x itself is zero. So does MART.
    elif config.attack.name == "apgd" and config.method == "at":
        objective = dataclasses.replace(objective, start=no_start)
    return with_own_loss(objective, loss) if loss else objective


def _optimizer(config: ConfigDict, steps_per_epoch: int) -> optax.GradientTransformation:
    settings, schedule = config.optimizer, _schedule(config, steps_per_epoch)
    decay_and_clip = settings.weight_decay, settings.clip_norm
    if settings.name == "adamw":
        betas = settings.momentum, settings.beta2
        return optimizers.clipped_adamw(schedule, betas, *decay_and_clip)
    return optimizers.clipped_sgd(schedule, settings.momentum, *decay_and_clip)


def rising_epochs(config: ConfigDict) -> float:
    """Over which the learning rate rises to its peak."""
    half = config.epochs / 2 if config.optimizer.schedule == "cyclic" else 0
    return float(config.optimizer.warmup_epochs or half)


def _schedule(config: ConfigDict, steps_per_epoch: int) -> optax.Schedule:
    settings, rising = config.optimizer, round(rising_epochs(config) * steps_per_epoch)
    if settings.schedule == "drops":
        drops = [epoch * steps_per_epoch for epoch in settings.lr_drops]
        return optimizers.with_warmup(optimizers.step_schedule(settings.lr, drops), rising)
    falling = {"cosine": optimizers.cosine_schedule, "cyclic": optimizers.linear_schedule}
    span = rising, config.epochs * steps_per_epoch
    schedule = falling[settings.schedule](settings.lr, settings.final_lr, *span)
    return optimizers.with_warmup(schedule, rising)
