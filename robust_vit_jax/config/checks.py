"""The checks across keys, which refuse values that are valid alone but not together."""

from ml_collections import ConfigDict

from robust_vit_jax.config import derived
from robust_vit_jax.config.code_files import Reference
from robust_vit_jax.config.own_code import EVALUATION_KEYS, is_own_attack, references_in
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.catalog import AUTO
from robust_vit_jax.models.custom import CUSTOM
from robust_vit_jax.models.network import Network
from robust_vit_jax.models.parts import named_parts
from robust_vit_jax.text import format_length, printable
from robust_vit_jax.threat import NORMS, checked_threat
from robust_vit_jax.training.attacks import training_attack


def check_config(config: ConfigDict) -> None:
    """Runs the checks that apply in every mode."""
    if config.batch_size % config.accumulation:
        raise UserError(
            f"accumulation={config.accumulation} does not divide batch_size={config.batch_size}. "
            "Choose one that does."
        )
    _check_data(config)
    if config.model.name == AUTO and not config.model.pretrained:
        raise UserError(
            "model.name=auto takes the architecture from pretrained weights. Set model.pretrained, "
            "or name a model."
        )
    if not (config.data.image_size or config.model.pretrained):
        raise UserError(
            "data.image_size=0 takes the size from pretrained weights. Set model.pretrained, or "
            "give a size."
        )
    derived.configured_network(config)
    _check_threat(config)
    _check_columns(config)


def check_training(config: ConfigDict) -> None:
    """Runs the checks that apply only to training."""
    if config.model.name != CUSTOM and (network := derived.configured_network(config)):
        _check_ard(config, network)  # A mistake here should not wait for a download.
        if config.model.patch_size or not config.model.pretrained:
            _check_prm(config, network)
    _check_attack(config)
    _check_step_size(config, "attack.step_size")
    _check_optimizer(config)
    _check_weight_perturbation(config)
    _check_hardening(config)
    if not derived.uses_labels(config):
        _check_without_labels(config)
    extra = derived.extra_rows(config)
    if config.data.extra_images and not 0 < extra < config.batch_size:
        raise UserError(
            f"data.extra_share={config.data.extra_share:g} makes {extra} of a batch's "
            f"{config.batch_size} images extra ones. Choose a share that leaves some of each kind."
        )
    if config.model.name == CUSTOM and (config.remat or config.precision == "bfloat16"):
        key, cure = ("remat", "nn.remat") if config.remat else ("precision", "its layers' dtype")
        raise UserError(f"{key} cannot reach into a module of your own. Unset it, and use {cure}.")


def check_trainable(config: ConfigDict, network: Network, steps_per_epoch: int) -> None:
    """Runs the checks that need the network as the data and any pretrained weights make it."""
    _check_ard(config, network)
    _check_prm(config, network)
    named_parts(network, config.optimizer.freeze)
    _check_countable(config, network, steps_per_epoch)


def check_new_run(config: ConfigDict) -> None:
    """Refuses settings that cannot do what they say. A run that has started keeps its own."""
    if config.optimizer.freeze and not (config.model.pretrained or config.model.module):
        raise UserError(
            "optimizer.freeze would keep random weights as they are. Set model.pretrained, or "
            "freeze nothing."
        )
    optimizer = config.optimizer
    if optimizer.name == "adamw" and optimizer.lr >= 0.1 and not optimizer.freeze:
        raise UserError(
            f"optimizer.lr={optimizer.lr:g} is a rate for SGD, and would wreck the weights under "
            "AdamW. Set it to about 0.001, or leave it out."
        )
    reach, eps = config.attack.steps * config.attack.step_size, config.threat.eps
    steps_matter = training_attack(config.attack.name).takes_step_size
    if config.method != "natural" and steps_matter and reach < eps * (1 - 1e-6):
        raise UserError(
            f"The training attack moves at most {format_length(reach)}, less than ε = "
            f"{format_length(eps)}. Raise attack.steps or attack.step_size, or leave the step size "
            "to follow ε."
        )


def check_divides(config: ConfigDict, devices: int) -> None:
    """Checks that the batch divides evenly over the devices and the micro-batches."""
    batch_size, accumulation = config.batch_size, config.accumulation
    if batch_size % (devices * accumulation):
        each = f" and accumulation={accumulation}" if accumulation > 1 else ""
        raise UserError(
            f"batch_size={batch_size} does not divide over {devices} devices{each}. "
            f"Choose a multiple of {devices * accumulation}."
        )


def _check_countable(config: ConfigDict, network: Network, steps_per_epoch: int) -> None:
    """Checks that counts of steps, and PRM's count of patches × steps, fit in 32-bit integers."""
    patch = derived.mask_patch_size(config, network)
    grid = config.data.image_size // patch if config.warmup.prm else 1
    counts = {
        "warmup.epochs": config.warmup.epochs * max(grid**2, 1) * (config.method != "natural"),
        "warmup.eps_epochs": config.warmup.eps_epochs + config.warmup.eps_delay,
        "awp.after_epochs": config.awp.after_epochs,
        "optimizer.warmup_epochs": config.optimizer.warmup_epochs,
        "optimizer.lr_drops": max(config.optimizer.lr_drops, default=0),
        "epochs": config.epochs * (config.optimizer.schedule != "drops"),
    }
    for key, count in counts.items():
        if (excess := count * steps_per_epoch / 2**31) >= 1:
            raise UserError(
                f"{key} is {excess:.3g} times as much as can be counted in 32 bits, at "
                f"{steps_per_epoch:,} steps an epoch. Lower it."
            )


def _check_data(config: ConfigDict) -> None:
    data = config.data
    if data.name == "folder" and not data.dir:
        raise UserError("data.name=folder needs data.dir. Set it to your folder of images.")
    if data.name == "digits" and data.dir:
        raise UserError("data.dir is set, but digits are built in. Set data.name=folder to use it.")
    if 0 < data.resized_size < data.image_size:
        raise UserError(
            f"data.resized_size={data.resized_size} is less than data.image_size="
            f"{data.image_size}, which is cropped from it. Raise it, or leave it out."
        )
    if config.eval.checkpoint == "best" and not data.holdout:
        raise UserError(
            "eval.checkpoint=best needs held-out training images to choose by. Set data.holdout, "
            "for example to 0.1, or eval.checkpoint=last."
        )


def _check_threat(config: ConfigDict) -> None:
    norm, eps = config.threat.norm, config.threat.eps
    checked_threat(norm, eps, derived.image_values(config), "threat.eps")
    for radius in config.eval.curve:
        checked_threat(norm, radius, derived.image_values(config), "eval.curve")
    if config.eval.curve and not config.eval.curve_attacks:
        raise UserError("eval.curve has no attack to run. Name one in eval.curve_attacks.")
    if derived.further_threats(config) and not config.eval.attacks:
        raise UserError("eval.threats has no attack to run. Name one in eval.attacks.")
    _check_step_size(config, "eval.step_size")


def _check_columns(config: ConfigDict) -> None:
    by_name: dict[str, Reference] = {}
    for key in EVALUATION_KEYS:
        for reference in references_in(key, config[key]):
            if (first := by_name.setdefault(reference.name, reference)) != reference:
                raise UserError(
                    f"{printable(f'{first} and {reference}')} would share the report's column "
                    f"{first.name}. Rename one of the functions."
                )


def _check_step_size(config: ConfigDict, key: str) -> None:
    if NORMS[config.threat.norm].per_pixel and (size := config[key]) >= 1:
        raise UserError(
            f"{key}={size:g} is longer than the range of a pixel, 0 to 1. For {size:g} levels out "
            f"of 255, write {key}={size:g}/255."
        )


def _warms_up(config: ConfigDict, technique: str) -> bool:
    return bool(config.warmup[technique] and config.warmup.epochs and config.method != "natural")


def _check_ard(config: ConfigDict, network: Network) -> None:
    if network.num_blocks or not _warms_up(config, "ard"):
        return
    cure = "Set warmup.ard=false, or warmup.epochs=0 for no warm-up at all."
    if config.model.name == CUSTOM:
        raise UserError(
            "For ARD, a module of your own needs an attribute num_blocks and an argument skip; see "
            f"docs/python.md. {cure}"
        )
    name = network.generic_name if config.model.name == AUTO else config.model.name
    raise UserError(f"ARD drops the gradient of attention, and {name} has no attention. {cure}")


def _check_prm(config: ConfigDict, network: Network) -> None:
    if not _warms_up(config, "prm"):
        return
    size, patch = config.data.image_size, derived.mask_patch_size(config, network)
    from_model = patch == config.model.patch_size == derived.own_patch_size(network)
    from_model &= not config.warmup.patch_size
    key = "model.patch_size" if from_model else "warmup.patch_size"
    if size % patch:
        raise UserError(
            f"{key}={patch} does not divide data.image_size={size}. Choose one that does."
        )
    if patch == size:
        raise UserError(
            f"{key}={patch} leaves one patch in an image of size {size}, too few for PRM to mask. "
            "Choose a smaller patch size, or set warmup.prm=false."
        )


def _check_attack(config: ConfigDict) -> None:
    name = config.attack.name
    if config.method == "natural" and is_own_attack(name):
        raise UserError(
            "method=natural runs no attack. Leave out your own, or choose another method."
        )
    if config.method == "natural" and (name != "pgd" or config.warmup.eps_epochs):
        key, cure = ("attack.name", "pgd") if name != "pgd" else ("warmup.eps_epochs", 0)
        raise UserError(
            f"method=natural runs no attack, so {key} would do nothing. Set {key}={cure}, or "
            "choose another method."
        )
    attack, steps, norm = training_attack(name), config.attack.steps, config.threat.norm
    if attack.single_step and steps != 1:
        raise UserError(f"{attack.title} takes one step, not {steps}. Set attack.steps=1.")
    if attack.per_pixel_only and not NORMS[norm].per_pixel:
        raise UserError(
            f"{attack.title} is defined for linf alone. Under {norm}, set attack.name=pgd."
        )


def _check_hardening(config: ConfigDict) -> None:
    if config.warmup.eps_delay and not config.warmup.eps_epochs:
        raise UserError(
            "warmup.eps_delay delays the growth of ε, and warmup.eps_epochs is 0. Set that too, "
            "since a sudden attack can wreck the model."
        )
    if config.warmup.eps_delay >= config.epochs:
        raise UserError(
            f"warmup.eps_delay={config.warmup.eps_delay:g} leaves none of the {config.epochs} "
            "epochs with an attack. Lower it."
        )
    if config.model.probe and not config.model.pretrained:
        raise UserError(
            "model.probe needs the features of model.pretrained. Set that, or no probe."
        )
    if derived.has_budget(config) and not config.data.holdout:
        raise UserError(
            "max_drop is measured on held-out training images. Set data.holdout, such as to 0.2."
        )
    if derived.has_budget(config) and config.eval.checkpoint == "best":
        raise UserError("max_drop chooses the model itself. Leave out eval.checkpoint=best.")


def _check_without_labels(config: ConfigDict) -> None:
    if not config.model.pretrained:
        raise UserError(
            f"method={config.method} keeps a model's features as they are under attack, and a new "
            "model has none worth keeping. Set model.pretrained."
        )
    keys = ("data.holdout", "data.balanced", "label_smoothing", "model.probe", "eval.before")
    if derived.has_budget(config):
        raise UserError(f"method={config.method} uses no labels, which max_drop needs. Unset it.")
    for key in keys:
        if config[key]:
            raise UserError(
                f"method={config.method} uses no labels, which {key} needs. Set it to 0."
            )
    if config.objective or is_own_attack(config.attack.name) or config.data.extra_images:
        raise UserError(
            f"method={config.method} uses no labels, so it takes no objective or attack of your "
            "own, and no data.extra_images. Leave those out."
        )


def _check_optimizer(config: ConfigDict) -> None:
    settings = config.optimizer
    if settings.name == "adamw" and settings.momentum == 1:
        raise UserError("AdamW's β₁ must be less than 1. Set optimizer.momentum=0.9.")
    if settings.nesterov and not (settings.name == "sgd" and settings.momentum):
        raise UserError(
            "optimizer.nesterov is for SGD with momentum. Unset it, or set optimizer.name=sgd and "
            "optimizer.momentum."
        )
    if settings.layer_decay != 1 and config.model.name == CUSTOM:
        raise UserError(
            "optimizer.layer_decay needs the order of the layers, which a module of your own does "
            "not give. Set it to 1."
        )
    if settings.schedule == "drops":
        if settings.final_lr:
            raise UserError(
                "optimizer.final_lr ends a cosine or a cycle, and optimizer.schedule is drops. "
                "Set it to cosine or cyclic, or set optimizer.final_lr=0."
            )
    elif settings.warmup_epochs >= config.epochs:
        raise UserError(
            f"optimizer.warmup_epochs={settings.warmup_epochs:g} leaves none of the "
            f"{config.epochs} epochs for the learning rate to fall in. Lower it."
        )
    elif settings.final_lr > settings.lr:
        raise UserError(
            f"optimizer.final_lr={settings.final_lr:g} is above the peak, optimizer.lr="
            f"{settings.lr:g}. Lower it."
        )


def _check_weight_perturbation(config: ConfigDict) -> None:
    awp = config.awp
    if awp.after_epochs and not awp.gamma:
        raise UserError("awp.after_epochs is set, but AWP is off. Set awp.gamma, such as to 0.005.")
    if awp.after_epochs >= config.epochs:
        raise UserError(
            f"AWP would start after {awp.after_epochs:g} epochs, and the run has {config.epochs}. "
            "Lower awp.after_epochs."
        )
