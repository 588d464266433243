"""The ImageNet recipe of Singh, Croce and Hein (2023, arXiv 2303.01870): ViT-B with a conv stem.

`:small` takes ViT-S, and `:patch` the plain stem. docs/recipes.md has their figures, and says
where this differs from their code.
"""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config(variants: str = "") -> ConfigDict:
    words = set(filter(None, variants.split(",")))
    if unknown := words - {"small", "patch"}:
        raise rv.UserError(f"Unknown variant {min(unknown)!r}. Choose from: small, patch.")
    config = rv.paper_config("imagenet", "deit_small" if "small" in words else "vit_base")
    if "small" not in words:
        config.model.pretrained = "google/vit-base-patch16-224"
    config.model.stem = "patch" if "patch" in words else "conv"
    config.epochs = 300 if "small" in words else 50 if "patch" in words else 250
    config.batch_size = 1024
    config.label_smoothing = 0.1
    config.ema_decay = 0.9999
    config.data.resize = "crop"
    config.data.interpolation = "bicubic"
    config.data.mean = config.data.std = ()
    config.data.random_crop = "resized"
    # timm's two operations, each with chance 0.5 and at nine tenths of the full strength.
    config.data.randaugment_ops = 1
    config.data.randaugment_magnitude = 27
    config.data.erase_prob = 0.25
    config.mix.prob = 1.0
    config.warmup.epochs = 0  # Raise this to add ARD and PRM.
    config.optimizer.name = "adamw"
    config.optimizer.schedule = "cosine"
    config.optimizer.beta2 = 0.95
    config.optimizer.clip_norm = 0
    config.eval.attacks = "autoattack"
    config.eval.limit = 5000
    # Each of these follows other keys. None stands for the key's default.
    rising, epochs = 10 if config.epochs == 50 else 20, config.epochs
    rv.derive(config, "attack.name", lambda c: None if c.method == "natural" else "apgd")
    rv.derive(config, "attack.steps", lambda c: None if c.attack.name == "nfgsm" else 2)
    rv.derive(config, "optimizer.warmup_epochs", lambda c: c.epochs * rising / epochs)
    rv.derive(config, "optimizer.lr", lambda c: {"adamw": 1e-3}.get(c.optimizer.name))
    rv.derive(config, "optimizer.weight_decay", lambda c: {"adamw": 0.05}.get(c.optimizer.name))
    rv.derive(
        config,
        "optimizer.final_lr",
        lambda c: 0 if c.optimizer.schedule == "drops" else c.optimizer.lr / 200,
    )
    return config
