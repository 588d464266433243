"""Values that follow from several keys of a config, such as what a 0 or `auto` stands for."""

import math
from typing import Any

from ml_collections import ConfigDict

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.catalog import NETWORKS, make_network
from robust_vit_jax.models.custom import CUSTOM, Custom
from robust_vit_jax.models.network import Network, Transformer
from robust_vit_jax.models.preprocessing import Colours
from robust_vit_jax.training.attacks import TRAINING_ATTACKS


def model_sizes(config: ConfigDict) -> dict[str, Any]:
    """Returns the config's model sizes as arguments of `create_model`. None means the default."""
    model = config.model
    optional = ("width", "depth", "heads", "mlp_ratio", "stages", "window_size")
    has_patches = isinstance(NETWORKS[model.name], Transformer)
    return {
        **{size: model[size] or None for size in optional},
        "stem": None if model.stem == "auto" else model.stem,
        "patch_size": model.patch_size or None if has_patches else None,
        "image_size": config.data.image_size,
    }


def configured_network(config: ConfigDict) -> Network:
    """Returns the config's network, with defaults where data or pretrained weights would decide."""
    if (config.model.name == CUSTOM) != bool(config.model.module):
        raise UserError(
            "model.name=custom and model.module are set by rv.train(config, workdir, module=...). "
            "Pass your Flax module there, and leave these keys alone."
        )
    if config.model.module:
        return Custom(config.data.image_size)
    return make_network(config.model.name, **model_sizes(config))


def loss_depends_on_micro_batches(config: ConfigDict) -> bool:
    """Returns whether micro-batches may change the loss, as with BatchNorm or a user's code."""
    return configured_network(config).batch_dependent or bool(config.objective)


def evaluation_batch_size(config: ConfigDict) -> int:
    """Returns the most images that an evaluation attacks at a time, over all devices."""
    return int(config.eval.batch_size or config.batch_size // config.accumulation)


def eval_step_size(config: ConfigDict, eps: float) -> float:
    """Returns the step size of PGD and CW in an evaluation at `eps`.

    Unless `eval.step_size` is set, it is the training attack's, as in the paper, if that lies
    between ε/8 and ε/2. Otherwise it is ε/4.
    """
    step, applies = config.attack.step_size, TRAINING_ATTACKS[config.attack.name].takes_step_size
    suits = applies and 1 / 8 - 1e-9 <= step / (eps or math.inf) <= 1 / 2 + 1e-9
    return float(config.eval.step_size or (step if suits else eps / 4))


def configured_colours(config: ConfigDict) -> Colours:
    return Colours(config.data.background, config.data.bit_depth)


def held_out_count(config: ConfigDict, available: int) -> int:
    """Returns how many of the available training images are held out."""
    return max(1, round(config.data.holdout * available)) if config.data.holdout else 0


def mask_patch_size(config: ConfigDict) -> int:
    """Returns the side, in pixels, of the patches that PRM masks."""
    if config.warmup.patch_size:
        return int(config.warmup.patch_size)
    if masks_own_patches(config):
        return int(config.model.patch_size)
    # The paper masks 4 pixels at 32×32 and 16 at 224×224, in Swin too.
    return 16 if config.data.image_size > 64 else 4


def masks_own_patches(config: ConfigDict) -> bool:
    """Returns whether PRM masks the model's own patches, unless `warmup.patch_size` is set."""
    return configured_network(config).masks_own_patches and config.model.patch_size > 0


def extra_rows(config: ConfigDict) -> int:
    """Returns how many images of each batch come from `data.extra_images`."""
    data = config.data
    return round(float(data.extra_share * config.batch_size)) if data.extra_images else 0


def rising_epochs(config: ConfigDict) -> float:
    """Returns the number of epochs over which the learning rate rises to its peak."""
    half = config.epochs / 2 if config.optimizer.schedule == "cyclic" else 0
    return float(config.optimizer.warmup_epochs or half)
