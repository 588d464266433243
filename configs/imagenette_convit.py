"""ConViT-Ti, or `:small` or `:base`, on Imagenette with ARD and PRM, or `:vanilla`."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config(variants: str = "") -> ConfigDict:
    return rv.paper_config("imagenette", "convit_tiny", variants)
