"""Hardens a pretrained DINOv2 on a few hundred images or more. `:cpu` takes them at 112×112.

This is the recipe of `robust-vit harden`, which also fits its sizes to the hardware.
"""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def _attack(config: ConfigDict) -> str:
    one_step = config.threat.norm == "linf" and config.attack.steps == 1
    return "nfgsm" if one_step and config.method != "natural" else "pgd"


def _labelled(config: ConfigDict) -> bool:
    return bool(config.method != "fare")


def _from_weights(config: ConfigDict) -> bool:
    return _labelled(config) and bool(config.model.pretrained)


def _relative_rate(config: ConfigDict) -> float:
    fine_tunes = config.model.pretrained and "backbone" not in config.optimizer.freeze
    return 0.005 if fine_tunes and config.optimizer.name == "adamw" else 0


def _delay(config: ConfigDict) -> float:
    return config.epochs / 10 if _labelled(config) and config.warmup.eps_epochs else 0


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "cpu"):
        raise rv.UserError(f"Unknown variant {variant!r}. The only one is cpu.")
    size, epoch_steps = (112, 150) if variant else (224, 200)
    config = rv.default_config()
    config.epochs = 5
    config.batch_size = 32
    config.log_every = 10
    config.model.name = "dinov2_small"
    config.model.pretrained = "facebook/dinov2-small"
    config.data.name = "folder"
    config.data.dir = "photos"
    config.mix.prob = 0.0
    config.attack.steps = 1
    config.warmup.epochs = 0
    config.optimizer.name = "adamw"
    config.optimizer.schedule = "cyclic"
    config.eval.attacks = "pgd20,autoattack_adaptive" if variant else "pgd20,autoattack"
    # A stored run keeps its own value of each of these. None stands for the key's default.
    rv.derive(config, "data.image_size", lambda c: 0 if c.model.name == "auto" else size)
    rv.derive(config, "min_epoch_steps", lambda c: epoch_steps)
    # Without this much augmentation, the model soon knows a few hundred images by heart.
    rv.derive(config, "data.random_crop", lambda c: "resized")
    rv.derive(config, "data.min_crop_area", lambda c: 0.1)
    rv.derive(config, "data.crop_padding", lambda c: c.data.image_size // 8)
    rv.derive(config, "data.color_jitter", lambda c: 0.3)
    rv.derive(config, "data.randaugment_ops", lambda c: 2)
    rv.derive(config, "data.balanced", _labelled)
    # The learning rate ends at 0, so only a budget needs held-out images to choose a model.
    rv.derive(config, "data.holdout", lambda c: 0.2 if c.max_drop < 100 else 0)
    rv.derive(config, "model.probe", _from_weights)
    rv.derive(config, "eval.before", _from_weights)
    rv.derive(config, "threat.eps", lambda c: 4 / 255 if c.threat.norm == "linf" else None)
    rv.derive(config, "attack.name", _attack)
    rv.derive(config, "warmup.eps_delay", _delay)
    rv.derive(config, "warmup.eps_epochs", lambda c: 0 if c.method == "natural" else c.epochs * 0.4)
    rv.derive(config, "optimizer.relative_lr", _relative_rate)
    rv.derive(config, "optimizer.warmup_epochs", lambda c: c.epochs / 5)
    rv.derive(config, "optimizer.weight_decay", lambda c: {"adamw": 0.05}.get(c.optimizer.name))
    return config
