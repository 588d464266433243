"""Values that follow from several keys of a config, such as what a 0 or `auto` stands for."""

import math
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.config.own_code import is_own_attack
from robust_vit_jax.config.rules import SMALL_PATCH
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.catalog import AUTO, NETWORKS, make_network
from robust_vit_jax.models.custom import CUSTOM, Custom
from robust_vit_jax.models.network import Network, Transformer
from robust_vit_jax.models.preprocessing import Colours
from robust_vit_jax.threat import Threat, format_threat, parse_threats
from robust_vit_jax.training.attacks import training_attack
from robust_vit_jax.training.objectives import OBJECTIVES

NO_BUDGET = 100.0  # No model can lose more points than this.


def model_sizes(config: ConfigDict) -> dict[str, Any]:
    """Returns the config's model sizes as arguments of `create_model`. None means the default."""
    model = config.model
    numbers = ("width", "depth", "heads", "mlp_ratio", "stages", "window_size")
    words = ("stem", "activation", "shortcut", "pooling")
    has_patches = model.name == AUTO or isinstance(NETWORKS[model.name], Transformer)
    return {
        **{size: model[size] or None for size in (*numbers, "norm_eps", "enlarged_size")},
        **{word: None if model[word] == "auto" else model[word] for word in words},
        "patch_size": model.patch_size or None if has_patches else None,
        "image_size": config.data.image_size or None,
    }


def configured_network(config: ConfigDict) -> Network | None:
    """Returns the config's network, with defaults where data or pretrained weights would decide.

    It is None if the weights decide the architecture or the image size.
    """
    if (config.model.name == CUSTOM) != bool(config.model.module):
        raise UserError(
            "model.name=custom and model.module are set by rv.train(config, workdir, module=...). "
            "Pass your Flax module there, and leave these keys alone."
        )
    if config.model.module:
        return Custom(config.data.image_size)
    if config.model.name == AUTO or not config.data.image_size:
        return None
    sizes, named = model_sizes(config), NETWORKS[config.model.name]
    if isinstance(named, Transformer) and config.model.pretrained and not sizes["patch_size"]:
        side = config.model.enlarged_size or config.data.image_size
        likely = [named.patch_size] if side >= 4 * named.patch_size else []
        sizes["patch_size"] = next(p for p in (*likely, SMALL_PATCH, 1) if side % p == 0)
    return make_network(config.model.name, **sizes)


def loss_depends_on_micro_batches(config: ConfigDict, network: Network | None = None) -> bool:
    """Returns whether micro-batches may change the loss, as with BatchNorm or a user's code."""
    network = network or configured_network(config)
    own_code = bool(config.objective) or is_own_attack(config.attack.name)
    return network is None or network.batch_dependent or own_code


def uses_labels(config: ConfigDict) -> bool:
    return OBJECTIVES[config.method].labelled


def has_budget(config: ConfigDict) -> bool:
    return bool(config.max_drop < NO_BUDGET)


def keeps_initial_model(config: ConfigDict) -> bool:
    """Returns whether the run needs the model that it started from, and so stores it."""
    return bool(config.eval.before or has_budget(config) or not uses_labels(config))


def evaluation_batch_size(config: ConfigDict) -> int:
    """Returns the most images that an evaluation attacks at a time, over all devices."""
    return int(config.eval.batch_size or config.batch_size // config.accumulation)


def eval_step_size(config: ConfigDict, eps: float) -> float:
    """Returns the step size of PGD and CW in an evaluation at `eps`.

    Unless `eval.step_size` is set, it is the training attack's, as in the paper, if that lies
    between ε/8 and ε/2. Otherwise it is ε/4.
    """
    step, applies = config.attack.step_size, training_attack(config.attack.name).takes_step_size
    suits = applies and 1 / 8 - 1e-9 <= step / (eps or math.inf) <= 1 / 2 + 1e-9
    return float(config.eval.step_size or (step if suits else eps / 4))


def configured_colours(config: ConfigDict) -> Colours:
    return Colours(config.data.background, config.data.bit_depth)


def image_values(config: ConfigDict, channels: int = 3) -> int:
    """Returns the number of values in an image, or an upper bound while its size is unknown."""
    return int(channels * (config.data.image_size or 2**16) ** 2)


def further_threats(config: ConfigDict) -> list[Threat]:
    """Returns the threat models of `eval.threats`, without the evaluation's main one."""
    threats = parse_threats(config.eval.threats, image_values(config), "eval.threats")
    main = format_threat(**config.threat)
    return [threat for threat in threats if format_threat(threat.norm, float(threat.eps)) != main]


def held_out_count(config: ConfigDict, available: int) -> int:
    """Returns how many of the available training images are held out."""
    return max(1, round(config.data.holdout * available)) if config.data.holdout else 0


def steps_per_epoch(config: ConfigDict, training_images: int) -> int:
    """Returns the length of an epoch, which is 0 if the images do not fill one batch."""
    batches = training_images // config.batch_size
    return int(max(batches, config.min_epoch_steps)) if batches else 0


def mask_patch_size(config: ConfigDict, network: Network | None) -> int:
    """Returns the side, in the pixels of the user's images, of the patches that PRM masks."""
    # The paper masks 4 pixels at 32×32 and 16 at 224×224, in Swin too.
    usual = 16 if config.data.image_size > 64 else 4
    return int(config.warmup.patch_size or own_patch_size(network) or usual)


def own_patch_size(network: Network | None) -> int:
    """Returns the side of the model's patches before any enlarging, or 0 if PRM cannot use them."""
    if not (isinstance(network, Transformer) and network.masks_own_patches):
        return 0
    side, remainder = divmod(network.patch_size * network.image_size, network.side)
    return 0 if remainder else int(side)


def extra_rows(config: ConfigDict) -> int:
    """Returns how many images of each batch come from `data.extra_images`."""
    data = config.data
    return round(float(data.extra_share * config.batch_size)) if data.extra_images else 0


def rising_epochs(config: ConfigDict) -> float:
    """Returns the number of epochs over which the learning rate rises to its peak."""
    half = config.epochs / 2 if config.optimizer.schedule == "cyclic" else 0
    return float(config.optimizer.warmup_epochs or half)
