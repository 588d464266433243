"""ViT-B on CIFAR-10 with ARD and PRM, or `:vanilla`."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config(variants: str = "") -> ConfigDict:
    return rv.paper_config("cifar10", "vit_base", variants)
