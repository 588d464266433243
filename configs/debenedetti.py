"""The light ImageNet recipe of Debenedetti, Sehwag and Mittal (2023, arXiv 2209.07399), for DeiT-S.

docs/recipes.md has their figures, and says where this differs from their code.
"""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config() -> ConfigDict:
    config = rv.paper_config("imagenet", "deit_small")
    config.epochs = 110
    config.label_smoothing = 0.1
    config.model.pretrained = ""
    config.data.resize = "crop"
    config.data.interpolation = "bicubic"
    config.data.mean, config.data.std = (0.0,), (1.0,)
    config.data.random_crop = "resized"
    config.data.color_jitter = 0.4
    config.mix.prob = 0.0
    config.attack.steps = 1
    config.warmup.epochs = 0  # Raise this to add ARD and PRM.
    config.optimizer.name = "adamw"
    config.optimizer.schedule = "cosine"
    config.optimizer.clip_norm = 0
    config.eval.attacks = "autoattack"
    config.eval.limit = 5000
    # Each of these follows other keys. None stands for the key's default.
    rv.derive(config, "attack.step_size", lambda c: {1: 1.5 * c.threat.eps}.get(c.attack.steps))
    rv.derive(config, "warmup.eps_epochs", lambda c: 0 if c.method == "natural" else c.epochs / 11)
    rv.derive(config, "optimizer.warmup_epochs", lambda c: c.epochs / 11)
    rv.derive(config, "optimizer.lr", lambda c: {"adamw": 5e-4}.get(c.optimizer.name))
    rv.derive(config, "optimizer.weight_decay", lambda c: {"adamw": 0.5}.get(c.optimizer.name))
    rv.derive(
        config,
        "optimizer.final_lr",
        lambda c: 0 if c.optimizer.schedule == "drops" else c.optimizer.lr / 50,
    )
    return config
