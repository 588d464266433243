"""Fine-tunes DINOv2 on CIFAR-10, with ARD and PRM. `:cpu` takes 37 tokens and a one-step attack."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "cpu"):
        raise rv.UserError(f"Unknown variant {variant!r}. The only one is cpu.")
    config = rv.default_config()
    config.model.name = "dinov2_small"
    config.model.pretrained = "facebook/dinov2-small"
    config.data.name = "cifar10"
    config.data.image_size = 32
    config.data.holdout = 0
    config.mix.prob = 0.0
    config.optimizer.name = "adamw"
    config.optimizer.schedule = "cyclic"
    if variant:
        config.epochs = 2
        config.data.crop_padding = 0
        config.attack.steps = 1
        config.eval.attacks = "pgd20,autoattack_adaptive"
    else:
        config.epochs = 10
        config.eval.attacks = "pgd20,autoattack"
    # A stored run keeps its own value of each of these. None stands for the key's default.
    rv.derive(config, "model.enlarged_size", lambda c: 84 if variant else 112)
    rv.derive(config, "model.probe", lambda c: bool(c.model.pretrained) and c.method != "fare")
    rv.derive(config, "warmup.eps_epochs", lambda c: 0 if c.method == "natural" else c.epochs / 5)
    rv.derive(config, "warmup.eps_delay", lambda c: c.warmup.eps_epochs / 4)
    rv.derive(config, "optimizer.warmup_epochs", lambda c: c.epochs / 8)
    rv.derive(config, "optimizer.lr", lambda c: {"adamw": 8e-5}.get(c.optimizer.name))
    rv.derive(config, "optimizer.weight_decay", lambda c: {"adamw": 0.05}.get(c.optimizer.name))
    return config
