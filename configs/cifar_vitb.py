"""ViT-B on CIFAR-10 with ARD and PRM, as in Mo et al. (2022). The defaults hold the recipe."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config() -> ConfigDict:
    config = rv.default_config()
    config.model.name = "vit_base"
    config.model.pretrained = "google/vit-base-patch16-224"
    config.data.name = "cifar10"
    config.data.mean = (0.4914, 0.4822, 0.4465)
    config.data.std = (0.2471, 0.2435, 0.2616)
    config.data.holdout = 0.0  # The paper trains on every image and reports the last epoch.
    return config
