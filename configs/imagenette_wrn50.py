"""WideResNet-50-2 on Imagenette with clipping, or `:noclip`: Table 6 of Mo et al. (2022)."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config(variants: str = "") -> ConfigDict:
    return rv.paper_config("imagenette", "wide_resnet50_2", variants)
