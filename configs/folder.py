"""Hardens a pretrained ViT-B on your own class folders. `:cpu` takes a ResNet-18 at 64×64."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "cpu"):
        raise rv.UserError(f"Unknown variant {variant!r}. The only one is cpu.")
    config = rv.paper_config("imagenette", "resnet18" if variant else "vit_base")
    config.data.name = "folder"
    config.data.dir = "photos"
    config.data.mean = config.data.std = ()
    config.data.holdout = 0.1
    config.threat.eps = 4 / 255
    config.attack.step_size = 1 / 255
    if variant:
        config.epochs = 20
        config.batch_size = 16
        config.log_every = 4
        config.data.image_size = 64
        config.mix.prob = 0.0
        config.attack.steps = 2
        config.attack.step_size = 3 / 255
        config.warmup.eps_epochs = 2
        config.optimizer.name = "adamw"
        config.optimizer.lr = 0.001
        config.optimizer.schedule = "cosine"
        config.eval.attacks = "pgd20,autoattack_fast"
        config.eval.step_size = 1 / 255
    return config
