"""The CIFAR-10 recipe of Wang et al. (2023, arXiv 2302.04638): WRN-28-10 and generated images.

It needs their million generated images, `1m.npz`. They report 91.12% natural accuracy and 63.35%
under AutoAttack. docs/recipes.md says where this differs from their code.
"""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config() -> ConfigDict:
    config = rv.default_config()
    config.model.name = "dm_wrn_28_10"
    config.epochs = 400
    config.batch_size = 512
    config.method = "trades"
    config.beta = 5.0
    config.label_smoothing = 0.1
    config.ema_decay = 0.995
    config.data.name = "cifar10"
    config.data.image_size = 32
    config.data.mean = (0.4914, 0.4822, 0.4465)
    config.data.std = (0.2471, 0.2435, 0.2616)
    config.data.holdout = 1024 / 50_000
    config.data.extra_images = "1m.npz"
    config.data.extra_share = 0.7
    config.mix.prob = 0.0
    config.warmup.epochs = 0
    config.optimizer.schedule = "cosine"
    config.optimizer.weight_decay = 5e-4
    config.optimizer.clip_norm = 0
    config.eval.attacks = "autoattack"
    # Each of these follows other keys. None stands for the key's default.
    rv.derive(config, "optimizer.warmup_epochs", lambda c: c.epochs / 40)
    rv.derive(config, "optimizer.lr", lambda c: {"sgd": 0.2}.get(c.optimizer.name))
    rv.derive(config, "optimizer.nesterov", lambda c: c.optimizer.name == "sgd")
    return config
