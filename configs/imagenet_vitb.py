"""ViT-B on ImageNet-1K with ARD and PRM, or `:vanilla`: Table 7 of Mo et al. (2022)."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config(variants: str = "") -> ConfigDict:
    return rv.paper_config("imagenet", "vit_base", variants)
