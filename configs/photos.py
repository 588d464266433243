"""Hardens a pretrained DINOv2 on a few hundred images or more. `:cpu` takes them at 56×56."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "cpu"):
        raise rv.UserError(f"Unknown variant {variant!r}. The only one is cpu.")
    config = rv.default_config()
    # A small folder gets 250 steps, and one of 1,600 images or more gets five passes.
    config.epochs = 5
    config.min_epoch_steps = 50
    config.batch_size = 32
    config.log_every = 10
    config.model.name = "dinov2_small"
    config.model.pretrained = "facebook/dinov2-small"
    config.model.patch_size = 14
    config.data.name = "folder"
    config.data.dir = "photos"
    config.data.image_size = 56 if variant else 224
    config.data.crop_padding = config.data.image_size // 8
    config.data.holdout = 0  # The learning rate ends at 0, so the last epoch is the one to keep.
    config.mix.prob = 0.0
    config.threat.eps = 4 / 255
    config.attack.name = "nfgsm"
    config.attack.steps = 1
    config.warmup.epochs = 0
    config.warmup.eps_epochs = 2
    config.optimizer.name = "adamw"
    config.optimizer.lr = 1e-4
    config.optimizer.schedule = "cyclic"
    config.optimizer.warmup_epochs = 1
    config.optimizer.weight_decay = 0.05
    config.eval.attacks = "autoattack_adaptive" if variant else "autoattack"
    return config
