"""Attacks on any JAX function that maps images in [0, 1] to logits."""

from robust_vit_jax.attacks.for_training import training_pgd
from robust_vit_jax.attacks.interface import apgd, autoattack, fab, pgd, square
from robust_vit_jax.attacks.prm import prm_mask

__all__ = ["apgd", "autoattack", "fab", "pgd", "prm_mask", "square", "training_pgd"]
