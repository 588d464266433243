"""Fine-tunes DINOv2 on CIFAR-10, with ARD and PRM. `:cpu` takes 17 tokens and a one-step attack."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "cpu"):
        raise rv.UserError(f"Unknown variant {variant!r}. The only one is cpu.")
    config = rv.default_config()
    config.model.name = "dinov2_small"
    config.model.pretrained = "facebook/dinov2-small"
    config.model.patch_size = 14
    config.data.name = "cifar10"
    config.data.holdout = 0
    config.mix.prob = 0.0
    config.optimizer.name = "adamw"
    config.optimizer.lr = 8e-5
    config.optimizer.schedule = "cyclic"
    config.optimizer.weight_decay = 0.05
    if variant:
        config.epochs = 2
        config.model.enlarged_size = 56
        config.data.crop_padding = 0
        config.attack.steps = 1
        config.attack.step_size = 10 / 255
        config.eval.attacks = "autoattack_adaptive"
    else:
        config.epochs = 10
        config.model.enlarged_size = 112
        config.eval.attacks = "pgd20,autoattack"
    config.optimizer.warmup_epochs = config.epochs / 8
    config.warmup.epochs = config.warmup.eps_epochs = config.epochs / 4
    return config
