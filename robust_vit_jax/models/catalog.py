"""The named sizes."""

from typing import Any

from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.models.vit import ViT

NETWORKS = {
    "vit_base": ViT(width=768, depth=12, heads=12),
    "vit_small": ViT(width=384, depth=12, heads=6),
    "deit_small": ViT(width=384, depth=12, heads=6),
    "deit_tiny": ViT(width=192, depth=12, heads=3),
    # The name for a size of one's own; its defaults are the quickstart's.
    "vit": ViT(width=64, depth=3, heads=4, mlp_ratio=2.0),
}


def make_network(name: str, **sizes: float | None) -> ViT:
    """The named network with each of `sizes` that is not None in place of its own."""
    if name not in NETWORKS:
        raise unknown("model name", name, NETWORKS)
    given: dict[str, Any] = {size: value for size, value in sizes.items() if value is not None}
    for size, value in given.items():
        if value <= 0:
            raise UserError(f"The model's {size} is {value}. Give a positive number.")
    network = NETWORKS[name].clone(**given)
    if network.image_size % network.patch_size:
        divisors = [n for n in range(1, network.image_size) if network.image_size % n == 0]
        raise UserError(
            f"The patch size {network.patch_size} does not divide the image size "
            f"{network.image_size}. Choose a patch_size from: {', '.join(map(str, divisors))}."
        )
    if network.width % network.heads:
        raise UserError(
            f"The model's width {network.width} does not divide into {network.heads} heads. "
            "Make width a multiple of heads."
        )
    return network
